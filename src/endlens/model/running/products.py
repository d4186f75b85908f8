"""Faster matrix products on a CPU, for the twin's linear layers.

oneDNN lays a weight out anew for every product, and each call has a fixed cost. So weights are
laid out once, and layers that take the same input, such as queries, keys and values, become one.
torch has no public call for this. docs/performance.md gives what it gains.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from endlens.model.parts.head import Head
from endlens.model.parts.hooks import hooking
from endlens.model.parts.loading import multiplies_bfloat16
from endlens.model.running.runner import Runner

MAX_COPIED_BYTES = 1 << 30
_FEWEST_WEIGHTS = 1 << 16


class _Packed(nn.Module):
    """Linear layers that take one input, as one product."""

    def __init__(self, layers: list[Any], moves: bool) -> None:
        super().__init__()
        self.layers, self.moves = layers, moves
        self._sizes = [len(layer.weight) for layer in layers]
        joined = torch.cat([layer.weight.detach() for layer in layers])
        self._weight = torch.ops.mkldnn._reorder_linear_weight(joined, 256)
        biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
        self._bias = torch.cat(biases) if biases else None
        self._known: list[Any] = []
        self._checksum = self._current_checksum()
        for layer in layers if moves else ():
            # Any code that reads the weight itself now fails the check at loading.
            layer.weight.data = joined.new_full((1,), torch.nan).expand_as(layer.weight)

    def forward(self, given: Tensor) -> Tensor:
        given = given.to(self._weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(given, self._weight, self._bias, "none", [], "")  # type: ignore[no-any-return]

    def know(self, given: Tensor, product: Tensor) -> None:
        self._known[:] = given, product.split(self._sizes, dim=-1)

    def part(self, index: int, given: Tensor) -> Tensor:
        if not self._known and len(self._sizes) == 1:
            return self.forward(given)
        if not self._known or self._known[0] is not given:
            self.know(given, self.forward(given))
        part: Tensor = self._known[1][index]
        if index == len(self._sizes) - 1:
            self._known.clear()
        return part

    def is_stale(self) -> bool:
        return self._current_checksum() != self._checksum

    def move_back(self) -> None:
        for layer, weight in zip(
            self.layers, self._weight.to_dense().split(self._sizes), strict=True
        ):
            layer.weight.data = weight.clone()

    def _current_checksum(self) -> list[int]:
        """An edit through `.data` leaves no other sign, and a stale copy would be silent."""
        tensors = () if self.moves else (t for layer in self.layers for t in layer.parameters())
        return [int(_as_integers(tensor.detach()).sum()) for tensor in tensors]


class Products:
    """With `moves`, which is for a model that no one else holds, a packed weight takes the place
    of the plain one. Otherwise it is a copy, and only the first `MAX_COPIED_BYTES` are packed."""

    def __init__(self, runner: Runner, head: Head, ids: Tensor, moves: bool) -> None:
        self._head = self._fast_head = head
        self._groups, self._openers = _sharing_inputs(runner, ids)
        self._groups += [[last] for last in head.modules[-1:] if _can_pack(last)]
        self._moves, self.is_packed = moves, False
        self._packed: dict[nn.Module, _Packed] = {}
        self._uses = Counter(p for _, p in runner.network.named_parameters(remove_duplicate=False))

    def pack(self) -> None:
        last: Any = self._head.modules[-1]
        room, self.is_packed = MAX_COPIED_BYTES, True
        for layers in self._groups:
            is_head = layers[0] is last  # lenses differentiate it, and read rows of it
            alone = all(self._uses[layer.weight] == 1 for layer in layers)
            moves = self._moves and alone and not is_head
            size = 0 if moves else sum(layer.weight.nbytes for layer in layers)
            if size > room or sum(layer.weight.numel() for layer in layers) < _FEWEST_WEIGHTS:
                continue
            room -= size
            if layers[0] in self._packed:
                continue
            packed = self._packed[layers[0]] = _Packed(layers, moves)
            if is_head:
                self._fast_head = replace(self._head, modules=(*self._head.modules[:-1], packed))
            for index, layer in enumerate(() if is_head else layers):
                layer.forward = partial(packed.part, index)

    def drop_copies(self) -> None:
        self._unpack([first for first, packed in self._packed.items() if not packed.moves])

    def restore(self) -> None:
        """Leave every weight as it was loaded."""
        self._moves = False
        self._unpack(list(self._packed))

    def give_up(self) -> None:
        self.restore()
        self._groups = []

    def is_stale(self) -> bool:
        return any(packed.is_stale() for packed in list(self._packed.values()))

    def unembed(self, endpoints: Tensor) -> Tensor:
        return self._fast_head(endpoints[:, None])[:, 0].float()

    @torch.no_grad()
    def keeps_the_head(self, endpoints: Tensor) -> bool:
        plain = self._head(endpoints[:, None])[:, 0].float()
        error = (self.unembed(endpoints) - plain).norm() / plain.norm()
        return bool(error <= max(1e-4, 2 * torch.finfo(self._head.dtype).eps))

    def hoisted(self, mixer: nn.Module, stream: Tensor) -> Callable[[Tensor, Tensor], None]:
        """Project a whole row for a mixer that will be called on a few of its tokens at a time.

        What is returned is told their places and inputs, before each call.
        """
        packed = self._packed.get(self._openers.get(mixer, mixer))
        if packed is None:
            return lambda places, given: None
        product = packed.forward(stream[0])
        return lambda places, given: packed.know(given, product[places])

    def _unpack(self, firsts: list[nn.Module]) -> None:
        self._fast_head, self.is_packed = self._head, False
        for first in firsts:
            packed = self._packed[first]
            if packed.moves:
                packed.move_back()
            for layer in packed.layers:
                vars(layer).pop("forward", None)
            del self._packed[first]  # last, so that an interrupted call can be made again


def _sharing_inputs(runner: Runner, ids: Tensor) -> tuple[list[list[Any]], dict[Any, Any]]:
    """The blocks' linear layers in runs that take one input, and for each mixer the first layer
    that takes the mixer's own."""
    calls: list[tuple[Any, Tensor]] = []
    mixers = {block.mixer for block in runner.anatomy.blocks}
    with hooking() as hooks:
        for module in (m for block in runner.anatomy.blocks for m in block.module.modules()):
            if module in mixers or _can_pack(module):
                hooks.before(module, partial(lambda m, given: calls.append((m, given)), module))
        runner.network(input_ids=ids, use_cache=False)
    times = Counter(module for module, _ in calls)
    groups: list[list[Any]] = []
    openers = {}
    for (earlier, taken), (module, given) in zip([(None, None), *calls], calls, strict=False):
        if module in mixers or times[module] > 1:
            continue
        follows = given is taken and groups and groups[-1][-1] is earlier
        if follows and (module.bias is None) == (groups[-1][-1].bias is None):
            groups[-1].append(module)
            continue
        groups.append([module])
        if given is taken and earlier in mixers:
            openers[earlier] = module
    return groups, openers


def _can_pack(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module) or module._forward_pre_hooks:
        return False
    weight, on_x86 = module.weight, torch.backends.cpu.get_cpu_capability().startswith("AVX")
    native = multiplies_bfloat16() if weight.dtype == torch.bfloat16 else weight.itemsize == 4
    usable = on_x86 and torch.backends.mkldnn.is_available() and weight.is_floating_point()
    return usable and native and type(weight) is nn.Parameter and weight.is_cpu


def _as_integers(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1).view(torch.uint8)
    return flat if len(flat) % 8 or flat.storage_offset() % 8 else flat.view(torch.int64)
