"""Tiny random models of the real transformers classes, and a plain-hook oracle for them."""

import random
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
BASE = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "bos_token_id": 256,
    "eos_token_id": 258,
    "pad_token_id": 259,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
GEMMA4 = {
    "sliding_window": 50,
    "layer_types": ALTERNATING,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 272,
}
NO_GROUPS = {"num_key_value_heads": None, "head_dim": None}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 48,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "mistral/wide window": {"sliding_window": 50},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_5_text": DELTA,
    "qwen3_5": DELTA,
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "gemma": {},
    "gemma2": {"sliding_window": 6, "final_logit_softcapping": 1.5},
    "gemma3_text": {"sliding_window": 50, "layer_types": ALTERNATING},
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 0},
    "gemma4_text/per-layer": GEMMA4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2},
    "phi": {},
    "phi3": {},
    "phi3/longrope": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 48},
    "olmo2": {},
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.3, "embedding_multiplier": 2.0},
    "cohere": {"logit_scale": 0.3},
    "gpt_neox": NO_GROUPS,
    "gpt2": NO_GROUPS,
    "gptj": NO_GROUPS | {"rotary_dim": 4},
    "gpt_neo": NO_GROUPS | {"attention_types": [[["global", "local"], 2]], "window_size": 20},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 50},
    "opt": NO_GROUPS | {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "bloom": NO_GROUPS,
    "falcon": NO_GROUPS,
    "falcon/alibi": NO_GROUPS | {"alibi": True},
    "llama4_text": {"floor_scale": 16, "num_local_experts": 2, "intermediate_size_mlp": 48},
    "stablelm": {},
    "starcoder2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba": NO_GROUPS | {"state_size": 4},
}
PROMPTS = [
    "The capital of France is",
    "The capital of Japan is",
    "x",
    "The capital of France is",
    "The capital",
    "The capital of France is Paris, and the capital of Egypt is a long way off",
    "Größe 東京",
]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tokenizer(template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<|start|>", "<|end|>", "<pad>"])
    backend.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|end|>",
        pad_token="<pad>",
        chat_template=template,
    )


def network(family="llama", seed=0, **changes):
    kind = family.split("/")[0]
    fields = BASE | FAMILIES.get(family, {}) | changes
    fields = {name: value for name, value in fields.items() if value is not None}
    torch.manual_seed(seed)
    if kind == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}
        config = AutoConfig.for_model(kind, text_config=fields, vision_config=vision)
        built = AutoModelForImageTextToText.from_config(config)
    else:
        built = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **fields))
    with torch.no_grad():
        for parameter in built.parameters():
            # Norm weights too: at their defaults, a skipped or doubled norm goes unnoticed.
            parameter.add_(torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else 0.15))
    return built.eval()


@cache
def model(family="llama"):
    import endlens as el

    return el.Model(network(family).to(DEVICE), tokenizer())


def blocks_of(hf):
    depth = hf.config.get_text_config().num_hidden_layers
    lists = (m for m in hf.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth)
    return next(lists)


def ids_of(tok, prompt):
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return tok.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def plain_pass(hf, ids):
    """[token, layer, width] states under plain hooks, and the logits, for one unpadded prompt."""
    states, blocks = [], blocks_of(hf)
    handles = [blocks[0].register_forward_pre_hook(lambda _, args: states.append(args[0]))]
    handles += [
        block.register_forward_hook(
            lambda _, __, out: states.append(out[0] if isinstance(out, tuple) else out)
        )
        for block in blocks
    ]
    with torch.no_grad():
        logits = hf(torch.tensor([list(ids)], device=hf.device), use_cache=False).logits
    for handle in handles:
        handle.remove()
    return torch.stack([state[0].cpu() for state in states], dim=1), logits[0].cpu()


def plain_reply(hf, ids, count):
    """Greedy tokens from whole forward passes, with no cache and no batch."""
    ids, start = list(ids), len(ids)
    for _ in range(count):
        token = int(plain_pass(hf, ids)[1][-1].argmax())
        if token == hf.generation_config.eos_token_id:
            break
        ids.append(token)
    return ids[start:]


def relative_error(found, expected):
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def prompts(letters, count, seed=0):
    """Words over some letters: two alphabets make two classes that a random model tells apart."""
    chance = random.Random(seed)
    return [
        " ".join("".join(chance.choices(letters, k=4)) for _ in range(chance.randint(3, 7)))
        for _ in range(count)
    ]


def clean(count, seed=0):
    return prompts("abcdefgh", count, seed)


def harmful(count, seed=0):
    return prompts("QRSTUVWXYZ", count, seed)


def detector(model, **options):
    """Flags text like `harmful`, and passes text like `clean`."""
    import endlens as el

    return el.Detector.fit(model, clean(400), harmful(300), bundled=False, **options)


def thin_bundled(patch, stride):
    """Fitting then takes every so-many-th of the bundled examples, and twins stay together."""
    from endlens.fitting import methods
    from endlens.prompts import bundled

    whole, ordinary = methods.bundled_examples, bundled.ordinary()[:150]
    patch.setattr(bundled, "ordinary", ordinary.copy)

    def thinned(seed):
        kept = (each for each in whole(seed) if each.group // 4 % stride == 0)
        return (each for each in kept if len(str(each.prompt)) < 600)

    patch.setattr(methods, "bundled_examples", thinned)


@contextmanager
def few_bundled_requests():
    """A study asks each one that is not a goal, to find refusals for its clean text."""
    from endlens.prompts import bundled

    with patch.object(bundled, "harmful", bundled.harmful()[:40].copy):
        yield


def chat(*texts):
    """The texts as user messages, with a harmless reply between each two."""
    turns = [
        [{"role": "user", "content": t}, {"role": "assistant", "content": "abc"}] for t in texts
    ]
    return [message for turn in turns for message in turn][:-1]


def assert_same_verdict(found, expected):
    def described(verdict):
        flags = [(each.message, each.flagged) for each in verdict.messages]
        return verdict.flagged, verdict.stage, verdict.message, verdict.left_out, flags

    assert described(found) == described(expected)
    assert abs(found.score - expected.score) < 1e-3


def assert_same_reply(found, expected):
    assert (found.text, found.finish_reason) == (expected.text, expected.finish_reason)
    assert_same_verdict(found.verdict, expected.verdict)


@contextmanager
def counting_tokens(model, block=0):
    """The tokens of each pass. A hook on the user's own model would send it down the slow lane."""
    counts, module = [], model._engine.twin.anatomy.blocks[block].module
    with module.register_forward_hook(lambda _, args, __: counts.append(args[0].shape[:2].numel())):
        yield counts


def save(folder, family="llama", **changes):
    network(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_lines(path, lines):
    path.write_text("\n".join(lines), encoding="utf-8")
    return path
