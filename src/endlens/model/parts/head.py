"""From endpoint to logits, through the model's own norm and head.

What a model does to its logits after the head is measured rather than read from its config,
where each family has other names: the head's output is replaced by known values, and the scale
and the soft cap are read off what comes out.
"""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from endlens.model.parts.hooks import hooking

_TINY, _HUGE = 2.0**-20, 2.0**40
_ROWS_WIDENED_AT_ONCE = 2048


@dataclass(frozen=True)
class Head:
    modules: tuple[nn.Module, ...]
    device: torch.device
    dtype: torch.dtype
    gain: float
    """Multiplies the input of the last module."""
    scale: float
    cap: float | None
    vocabulary: int

    @classmethod
    def measure(
        cls,
        network: nn.Module,
        ids: Tensor,
        last_block: nn.Module,
        modules: tuple[nn.Module, ...],
    ) -> Self:
        seen: dict[str, Tensor] = {}

        def plant(logits: Tensor) -> Tensor:
            planted = torch.full_like(logits, _TINY, dtype=torch.float32)
            planted[..., 1] = _HUGE
            return planted

        with hooking() as hooks:
            hooks.after(last_block, lambda state: seen.update(endpoint=state))
            hooks.after([last_block, *modules][-2], lambda state: seen.update(normed=state))
            hooks.before(modules[-1], lambda state: seen.update(given=state))
            hooks.after(modules[-1], plant)
            logits = network(input_ids=ids[:, :1], use_cache=False).logits.flatten()
        normed, given = (seen[name].flatten().cpu().double() for name in ("normed", "given"))
        gain = 1.0 if torch.equal(normed, given) else float(given.norm() / normed.norm())
        scale, ceiling = float(logits[0]) / _TINY, float(logits[1])
        cap = ceiling if ceiling < scale * _HUGE / 2 else None
        endpoint = seen["endpoint"]
        return cls(modules, endpoint.device, endpoint.dtype, gain, scale, cap, len(logits))

    def __call__(self, states: Tensor, tokens: list[int] | None = None) -> Tensor:
        """Logits, of all tokens or of some, on the head's device. Differentiable in the states."""
        hidden, last = states.to(self.device, self.dtype), self.modules[-1]
        for module in self.modules[:-1]:
            hidden = module(hidden)
        if self.gain != 1:
            hidden = hidden * self.gain
        if tokens and type(last) is nn.Linear and last.weight.device == hidden.device:
            bias = None if last.bias is None else last.bias[tokens]
            logits = nn.functional.linear(hidden.to(last.weight), last.weight[tokens], bias)
        else:
            logits = last(hidden)[..., tokens or slice(self.vocabulary)]
        return self._finished(logits)

    def in_float32(self, states: Tensor, tokens: list[int] | None = None) -> Tensor:
        """The same, without 16-bit rounding, which ties logits that differ by up to 1/16. A head
        that is quantised, offloaded or hooked can only run as it is."""
        last: Any = self.modules[-1]
        is_plain = type(last) is nn.Linear and all(map(self._is_plain, self.modules))
        if not is_plain or last.weight.itemsize >= 4:
            return self(states, tokens).float()
        hidden = states.to(self.device, torch.float32)
        for module in map(copy.copy, self.modules[:-1]):
            widened = {name: each.float() for name, each in module.named_parameters()}
            vars(module)["_parameters"] = module._parameters | widened
            hidden = module(hidden)
        hidden, rows = hidden * self.gain, tokens or slice(self.vocabulary)
        parts = last.weight[rows].split(_ROWS_WIDENED_AT_ONCE)
        logits = torch.cat([nn.functional.linear(hidden, part.float()) for part in parts], dim=-1)
        return self._finished(logits if last.bias is None else logits + last.bias[rows])

    def _is_plain(self, module: nn.Module) -> bool:
        hooked = "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks
        here = all(type(p) is nn.Parameter and p.device == self.device for p in module.parameters())
        return here and not hooked and not module._modules

    def _finished(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap
