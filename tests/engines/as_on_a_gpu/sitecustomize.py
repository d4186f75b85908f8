"""On the path, this folder makes a CPU run vLLM as a GPU does: on V2, in steps that overlap.

The runner's kernels are Triton's, so they are interpreted.
"""

import os
from types import SimpleNamespace

os.environ |= {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}

from triton.backends import backends

backends["cpu"] = SimpleNamespace(compiler=None, driver=SimpleNamespace(is_active=bool))


def overlap_steps():
    """As a plug-in, since the CPU's platform turns that off while the config is made."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_and_overlap(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(update_and_overlap)
