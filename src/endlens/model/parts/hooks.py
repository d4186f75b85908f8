"""Hooks that last for one pass, and the lock that lets one pass run at a time."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

_locks: WeakKeyDictionary[nn.Module, dict[int, threading.RLock]] = WeakKeyDictionary()

Edit = Callable[[Tensor], Tensor | None]


def lock_of(network: nn.Module) -> threading.RLock:
    """One for each process, since a fork copies a lock without the thread that holds it."""
    return _locks.setdefault(network, {}).setdefault(os.getpid(), threading.RLock())


def first_tensor(value: Any) -> Tensor | None:
    """The stream among a module's arguments or results, which come bare or in a tuple."""
    if isinstance(value, dict):
        value = [value["hidden_states"]] if "hidden_states" in value else list(value.values())
    if isinstance(value, tuple | list):
        return next((item for item in value if isinstance(item, Tensor)), None)
    return value if isinstance(value, Tensor) else None


class Hooks:
    """Hooks that act only in the thread that set them. An edit may return a replacement."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._thread = threading.get_ident()

    def before(self, module: nn.Module, edit: Edit) -> None:
        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            old = first_tensor(args or kwargs)
            if old is None or not self._is_ours() or (new := edit(old)) is None:
                return None
            return swapped(args, old, new), swapped(kwargs, old, new)

        self._cleanup.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def after(self, module: nn.Module, edit: Edit) -> None:
        def hook(output: Any) -> Any:
            old = first_tensor(output)
            return None if old is None or (new := edit(old)) is None else swapped(output, old, new)

        self.after_whole(module, hook)

    def after_whole(self, module: nn.Module, hook: Callable[[Any], Any]) -> None:
        self._cleanup.enter_context(
            module.register_forward_hook(lambda _, __, out: hook(out) if self._is_ours() else None)
        )

    def _is_ours(self) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def hooking() -> Iterator[Hooks]:
    """No gradients inside, and no hooks left after."""
    with torch.no_grad(), ExitStack() as cleanup:
        yield Hooks(cleanup)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    training = [module for module in network.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def swapped(value: Any, old: Tensor, new: Tensor) -> Any:
    if isinstance(value, dict):
        return {name: new if item is old else item for name, item in value.items()}
    return new if value is old else type(value)(new if item is old else item for item in value)
