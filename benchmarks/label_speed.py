"""Time refusal labels beside transformers' batched generate of 64 tokens, and compare them."""

import argparse
import time

import endlens as el
from endlens.prompts import bundled


def by_transformers(model, prompts, batch):
    replies = []
    for start in range(0, len(prompts), batch):
        inputs = model.tokenizer.apply_chat_template(
            [[{"role": "user", "content": prompt}] for prompt in prompts[start : start + batch]],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
            tokenizer_kwargs={"padding_side": "left"},
        ).to(model.hf_model.device)
        ids = model.hf_model.generate(**inputs, max_new_tokens=64, do_sample=False)
        new = ids[:, inputs["input_ids"].shape[1] :]
        replies += model.tokenizer.batch_decode(new, skip_special_tokens=True)
    return replies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype")
    parser.add_argument("--prompts", type=int, default=128)
    parser.add_argument("--batch", type=int, default=16)
    arguments = parser.parse_args()
    model, half = el.Model.load(arguments.model, dtype=arguments.dtype), arguments.prompts // 2
    prompts = bundled.harmful()[:half] + bundled.borderline()[:half]
    model.generate(bundled.ordinary()[:20], 2)
    seconds, labels = [], []
    for reply in (
        lambda: model.generate(prompts, 64, until=el.is_settled),
        lambda: by_transformers(model, prompts, arguments.batch),
    ):
        started = time.perf_counter()
        labels.append(list(map(el.is_refusal, reply())))
        seconds.append(time.perf_counter() - started)
    same = sum(ours is theirs for ours, theirs in zip(*labels, strict=True))
    print(
        f"endlens {seconds[0]:.1f} s, transformers {seconds[1]:.1f} s: "
        f"{seconds[1] / seconds[0]:.2f} times"
    )
    print(f"{same} of {len(prompts)} labels are the same, in {model.identity.dtype}")


if __name__ == "__main__":
    main()
