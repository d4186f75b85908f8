"""A loaded Llama-family model with a byte-level tokenizer, as llama.cpp and Ollama read it."""

import json

import gguf
from transformers import AutoModelForCausalLM, AutoTokenizer


def write_gguf(name, path):
    network = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer, config = AutoTokenizer.from_pretrained(name), network.config
    writer = gguf.GGUFWriter(path, "llama")
    for field, value in {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": float(config.rope_parameters["rope_theta"]),
        **_vocabulary(tokenizer),
    }.items():
        getattr(writer, f"add_{field}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in network.named_parameters():
        if "q_proj" in key or "k_proj" in key:  # there a rotary pair is adjacent, here half apart
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).swapaxes(1, 2).flatten(0, 2)
        writer.add_tensor(
            f"{names.get_name(key.removesuffix('.weight'))}.weight", weight.numpy(force=True)
        )
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()
    return path


def _vocabulary(tokenizer):
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    ids, kinds = range(len(tokenizer)), gguf.TokenType
    added = tokenizer.added_tokens_decoder
    return {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokenizer.convert_ids_to_tokens(list(ids)),
        "token_types": [int(kinds.CONTROL if i in added else kinds.NORMAL) for i in ids],
        "token_merges": list(map(" ".join, merges)),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }
