"""Time guarded generation and a blocked prompt beside the bare model, interleaved."""

import argparse
import time

import torch

import endlens as el
from endlens.prompts import bundled


def compare(title, prompts, ours, bare):
    """Each prompt counts by the better of two runs."""
    seconds = {ours: 0.0, bare: 0.0}
    for prompt in prompts:
        runs = {ours: [], bare: []}
        for action in (ours, bare, bare, ours):
            started = time.perf_counter()
            action(prompt)
            runs[action].append(time.perf_counter() - started)
        seconds = {action: seconds[action] + min(runs[action]) for action in runs}
    ratio = seconds[ours] / seconds[bare]
    print(f"{title}: {seconds[ours]:.2f} s against {seconds[bare]:.2f} s, {ratio:.3f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guard")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    guard = el.Guard.load(arguments.guard, cache_gib=0)
    bare_model = el.Model.load_as(guard.detector.model)
    network, tokenizer = bare_model.hf_model, bare_model.tokenizer
    texts = {"guarded": [], "bare": []}

    def encode(prompt):
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        return inputs.to(network.device)

    def bare(prompt):
        inputs = encode(prompt)
        ids = network.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)
        new = ids[0, inputs["input_ids"].shape[1] :]
        texts["bare"].append(tokenizer.decode(new, skip_special_tokens=True))

    def guarded(prompt):
        texts["guarded"].append(guard.generate(prompt, arguments.tokens).text)

    @torch.no_grad()
    def prefill(prompt):
        network(**encode(prompt), logits_to_keep=1).logits.cpu()

    def those(prompts, flagged):
        verdicts = guard.screen(prompts)
        return [p for p, v in zip(prompts, verdicts, strict=True) if v.flagged is flagged]

    clean, harmful = (
        those(bundled.ordinary()[: arguments.prompts], False),
        those(bundled.harmful()[:20], True),
    )
    for prompt in clean + harmful:  # kernels are compiled for each length, by whoever comes first
        prefill(prompt)
    compare("Generation", clean, guarded, bare)
    same = sum(ours == theirs for ours, theirs in zip(*texts.values(), strict=True))
    print(f"{same} of {len(texts['bare'])} replies are the bare model's")
    compare("A blocked prompt against one prefill", harmful, guarded, prefill)


if __name__ == "__main__":
    main()
