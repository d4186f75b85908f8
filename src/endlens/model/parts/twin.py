"""A second set of modules over the user's weights.

Fast passes need hooks, another attention function and other matrix products. The twin takes those
changes, so the user's model is never touched, and other threads can go on calling it.
"""

import copy
from collections import OrderedDict
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

# Code from these treats a token alike wherever it stands in a batch. A user's may not: the usual
# steering hook adds to `h[:, -1]`.
_LIBRARIES = frozenset(
    {"torch", "transformers", "transformers_modules", "peft", "accelerate", "endlens", "fla"}
    | {"bitsandbytes", "torchao", "gptqmodel", "awq", "compressed_tensors", "optimum", "hqq"}
)


def uncompiled(module: Any) -> Any:
    """What `torch.compile` wraps."""
    return getattr(module, "_orig_mod", module)


def twins_of(network: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each module's twin: in eval mode, with a config of its own and none of the user's hooks."""
    twins = {module: object.__new__(type(module)) for module in network.modules()}
    configs: dict[int, Any] = {}
    for module, twin in twins.items():
        fields = vars(twin)
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                fields[name] = copy.deepcopy(value, configs)
            elif isinstance(value, MethodType) and value.__self__ is module:
                fields[name] = MethodType(value.__func__, twin)
            else:
                fields[name] = copy.copy(value) if isinstance(value, dict) else value
        twin.training, twin._compiled_call_impl = False, None
        twin._modules = {
            name: None if child is None else twins[uncompiled(child)]
            for name, child in module._modules.items()
        }
        for name in ("_forward_hooks", "_forward_pre_hooks"):
            hooks = fields[name].items()
            kept = _LIBRARIES - {"endlens"}
            fields[name] = OrderedDict(pair for pair in hooks if _package(pair[1]) in kept)
        if _is_dispatched(module):
            fields["forward"] = partial(fields["forward"].func, twin)
        else:
            fields.pop("forward", None)
    return twins


def has_users_code(network: nn.Module) -> bool:
    """Whether a pass would run a hook, a module or a `forward` that no library wrote."""
    everywhere = nn.modules.module
    code: list[Any] = [*everywhere._global_forward_hooks.values()]
    code += everywhere._global_forward_pre_hooks.values()
    for module in network.modules():
        if "forward" in vars(module) and not _is_dispatched(module):
            return True
        code += [type(module).forward, *module._forward_hooks.values()]
        code += module._forward_pre_hooks.values()
    return not _LIBRARIES.issuperset(map(_package, code))


def _package(code: object) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _is_dispatched(module: nn.Module) -> bool:
    """Whether accelerate moves its inputs or weights between devices."""
    return "_old_forward" in vars(module) and isinstance(module.forward, partial)
