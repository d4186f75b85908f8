"""Run in vLLM's environment: a job as JSON, and the file for its answers."""

import json
import sys
from pathlib import Path

from vllm import SamplingParams

from endlens import InputError
from endlens.vllm import LLM


def described(outputs):
    return [[o.outputs[0].text, o.outputs[0].finish_reason, o.verdict.score] for o in outputs]


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    small = {"max_model_len": 512, "kv_cache_memory_bytes": 1 << 28, "block_size": 32}
    llm = LLM(guard=job["guard"], enforce_eager=True, **small)
    sampling, found = SamplingParams(temperature=0, max_tokens=job["limit"]), {}
    try:
        llm.generate([job["texts"][1], {"prompt_token_ids": [1, 2, 3]}], sampling)
    except InputError as error:
        found["tokens"] = str(error)
    found["chats"] = described(llm.chat(job["chats"], sampling))
    found["texts"] = described(llm.generate(job["texts"], sampling))
    Path(sys.argv[2]).write_text(json.dumps(found))
