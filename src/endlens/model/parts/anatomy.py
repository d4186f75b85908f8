"""Finding a model's blocks, sublayers and head by watching one forward pass.

The blocks are the largest list of modules that run once each, in order, on the stream. The head
is whatever runs after them. A block's midpoint is the tensor, at the door of its MLP, that the
earlier children add up to and from which the later ones add up to the block's output.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, pairwise, repeat
from typing import Any, Self

import torch
from torch import Tensor, nn

from endlens.errors import ModelError
from endlens.identity import Layout
from endlens.model.parts.hooks import first_tensor, hooking
from endlens.trace import MixerKind

_RECURRENT_TYPES = ("linear", "mamba", "conv", "recurrent")


@dataclass(frozen=True)
class Block:
    module: nn.Module
    kind: MixerKind
    mixer: nn.Module | None
    mlp: nn.Module | None = None
    """Set where one module does all of the MLP's work."""
    midpoint: nn.Module | None = None
    """The module whose input is the stream after the mixer."""
    parallel: bool = False
    lone: bool = False
    """Whether the block has a single sublayer."""
    outputs: int = 0
    """How many it returns in a tuple, or 0 if it returns the bare stream."""

    @property
    def has_mid(self) -> bool:
        return self.lone or self.parallel or self.midpoint is not None


@dataclass(frozen=True)
class Anatomy:
    blocks: tuple[Block, ...]
    head: tuple[nn.Module, ...]
    width: int

    def moved(self, places: Mapping[nn.Module, nn.Module]) -> Self:
        """The same parts, in another set of modules."""

        def move(block: Block) -> Block:
            parts = {k: places[v] for k, v in vars(block).items() if isinstance(v, nn.Module)}
            return replace(block, **parts)  # type: ignore[arg-type]

        head = tuple(places[module] for module in self.head)
        return replace(self, blocks=tuple(map(move, self.blocks)), head=head)


@dataclass
class _Call:
    module: nn.Module
    entered: int
    given: Tensor
    left: int = 0
    made: Tensor | None = None
    outputs: int = 0


def dissect(network: nn.Module, ids: Tensor, layout: Layout, config: Any) -> Anatomy:
    calls = _watch(network, ids)
    stack = _find_blocks(network, calls, ids.shape[1], layout)
    types = getattr(config, "layer_types", None) or ()
    blocks = tuple(
        replace(_dissect_block(call, _within(calls, call), str(kind), layout), outputs=call.outputs)
        for call, kind in zip(stack, chain(types, repeat("")), strict=False)
    )
    after = [call for call in calls if call.entered > stack[-1].left]
    head = (
        [_module_at(network, path) for path in layout.head]
        if layout.head
        else [call.module for call in _outermost(after)]
    )
    if not head:
        raise ModelError("No module follows the blocks. Name the head with Layout(head=...).")
    return Anatomy(blocks, tuple(head), stack[0].given.shape[-1])


def _watch(network: nn.Module, ids: Tensor) -> list[_Call]:
    calls: list[_Call] = []
    running: dict[nn.Module, _Call] = {}
    clock = count()

    def enter(module: nn.Module, given: Tensor) -> None:
        running[module] = _Call(module, next(clock), given.clone())
        calls.append(running[module])

    def leave(module: nn.Module, output: Any) -> None:
        if (made := first_tensor(output)) is not None and (call := running.pop(module, None)):
            call.left, call.made = next(clock), made.clone()
            call.outputs = len(output) if isinstance(output, tuple | list) else 0

    with hooking() as hooks:
        for module in network.modules():
            hooks.before(module, partial(enter, module))
            hooks.after_whole(module, partial(leave, module))
        output = network(input_ids=ids, use_cache=False)
    if getattr(output, "logits", None) is None:
        raise ModelError("The model gives no logits. Wrap a causal language model with its head.")
    if not output.logits.isfinite().all():
        raise ModelError("The model's logits are not finite. Load it in bfloat16 or float32.")
    return [call for call in calls if call.made is not None]


def _find_blocks(
    network: nn.Module, calls: list[_Call], length: int, layout: Layout
) -> list[_Call]:
    lists = (
        [_module_at(network, layout.blocks)]
        if layout.blocks
        else [m for m in network.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
    )
    for candidate in sorted(lists, key=_weight_count, reverse=True):
        members = set(candidate.children())
        stack = [call for call in calls if call.module in members]
        shapes = {t.shape for call in stack for t in (call.given, call.made) if t is not None}
        in_order = [call.module for call in stack] == list(candidate.children())
        if in_order and len(shapes) == 1 and shapes.pop()[:-1] == (1, length):
            _require_one_stream(stack)
            return stack
    raise ModelError(
        "No list of blocks that each map [batch, token, width] to the same shape was found. "
        "Name it with Layout(blocks=...)."
    )


def _require_one_stream(stack: Sequence[_Call]) -> None:
    for number, (earlier, later) in enumerate(pairwise(stack), 1):
        if not _same(later.given, earlier.made):
            raise ModelError(
                f"The output of block {number} is not the input of block {number + 1}, so the "
                "model has no single residual stream to read."
            )


def _dissect_block(block: _Call, inside: list[_Call], layer_type: str, layout: Layout) -> Block:
    children = list(_outermost(inside))
    sublayers = [i for i, call in enumerate(children) if _has_matrix(call.module)]
    inner = children[sublayers[0]] if len(sublayers) == 1 and not layout.mid else None
    if inner and _same(inner.given, block.given):
        wrapped = _dissect_block(inner, _within(inside, inner), layer_type, layout)
        if wrapped.has_mid and not wrapped.lone:  # the block is inside a module of the user's
            return replace(wrapped, module=block.module)
    mixer = children[sublayers[0]].module if sublayers else None
    kind = _kind(mixer, layer_type)
    if layout.mid:
        return Block(block.module, kind, mixer, midpoint=_module_at(block.module, layout.mid))
    if len(sublayers) == 1:
        return Block(block.module, kind, mixer, lone=True)
    for i in sublayers[1:]:
        mlp = children[i].module if i == sublayers[-1] else None
        normed = not _has_matrix(children[i - 1].module) and _same(
            children[i].given, children[i - 1].made
        )
        for door in (i - 1, i) if normed else (i,):
            mid = children[door].given
            if (
                not _same(mid, block.given)
                and _adds_up(mid, block.given, children[:door])
                and _adds_up(block.made, mid, children[door:])
            ):
                return Block(block.module, kind, mixer, mlp, midpoint=children[door].module)
    if len(sublayers) == 2:
        first, second = (children[i] for i in sublayers)
        terms = _stream_sized([first, second], block.given)
        if len(terms) == 2 and _near(sum(terms, _by_token(block.given, block.given)), block.made):
            return Block(block.module, kind, mixer, second.module, parallel=True)
    return Block(block.module, kind, mixer)


def _kind(mixer: nn.Module | None, layer_type: str) -> MixerKind:
    if mixer is None or layer_type in ("mlp", "moe"):
        return "none"
    convolves = any(isinstance(module, nn.Conv1d) for module in mixer.modules())
    recurrent = convolves or any(word in layer_type for word in _RECURRENT_TYPES)
    return "recurrent" if recurrent else "softmax"


def _adds_up(total: Tensor | None, base: Tensor, calls: Sequence[_Call]) -> bool:
    """Whether `total` is a weighted sum of `base` and the results of the calls."""
    if total is None or total.numel() != base.numel():
        return False
    target, terms = _by_token(total, base), [_by_token(base, base), *_stream_sized(calls, base)]
    sizes = target.norm(dim=-1, keepdim=True).clamp_min(1e-30)
    matrix = torch.stack([(term / sizes).flatten() for term in terms], dim=1)
    weights = torch.linalg.lstsq(matrix, (target / sizes).view(-1, 1), driver="gelsd").solution
    return _near((matrix @ weights).view(target.shape) * sizes, total)


def _stream_sized(calls: Sequence[_Call], stream: Tensor) -> list[Tensor]:
    results = (call.made for call in calls if call.made is not None)
    return [_by_token(made, stream) for made in results if made.numel() == stream.numel()]


def _by_token(tensor: Tensor, stream: Tensor) -> Tensor:
    return tensor.reshape(-1, stream.shape[-1]).cpu().double()


def _near(value: Tensor, target: Tensor | None) -> bool:
    """Judged on the median token: the first one's huge state would drown out the others."""
    assert target is not None
    found, wanted = _by_token(value, target), _by_token(target, target)
    error = ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp_min(1e-30)).median()
    return bool(error < 4 * torch.finfo(target.dtype).eps)


def _same(first: Tensor, second: Tensor | None) -> bool:
    return second is not None and torch.equal(
        first.flatten().cpu(), second.flatten().cpu().to(first.dtype)
    )


def _within(calls: list[_Call], outer: _Call) -> list[_Call]:
    return [call for call in calls if outer.entered < call.entered < outer.left]


def _outermost(calls: Sequence[_Call]) -> Iterator[_Call]:
    busy_until = -1
    for call in calls:
        if call.entered > busy_until:
            busy_until = call.left
            yield call


def own_weights(module: nn.Module) -> list[Tensor]:
    """Its parameters, and its buffers too if it packs a matrix in them, as GPTQ and AWQ do."""
    skipped = module._non_persistent_buffers_set
    saved = [each for name, each in module.named_buffers(recurse=False) if name not in skipped]
    is_packed = not module._modules and any(each.ndim == 2 for each in saved)
    return [*module.parameters(recurse=False), *(saved if is_packed else ())]


def _weights(root: nn.Module) -> Iterator[Tensor]:
    return chain.from_iterable(map(own_weights, root.modules()))


def _has_matrix(module: nn.Module) -> bool:
    return any(weight.ndim >= 2 for weight in _weights(module))


def _weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in _weights(module))


def _module_at(root: nn.Module, path: str) -> nn.Module:
    try:
        return root.get_submodule(path)
    except AttributeError as error:
        raise ModelError(f"The layout names {path!r}, but {error}.") from error
