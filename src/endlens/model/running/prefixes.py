"""Token sequences as a tree, so that a prefix is computed once, and can outlast its request.

A node is a run of tokens, with what is known of them: their slots in the pool, their rows, and
the recurrent state after them. A node that no request holds is freed, or kept in a cache from
which the least recently used leave first.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from endlens.batching import Ids, shared_length
from endlens.model.running.pool import KeyPool

_NOTHING: Ids = np.empty(0, dtype=np.int64)
_NODE_BYTES, _PIECE_BYTES = 2048, 400  # about what Python spends on each


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    key: Hashable
    """What its parent knows it by. None for the part of a request that no other may share."""
    ids: Ids
    first_read: int
    """The first of its tokens whose row is wanted."""
    users: int = 0
    computed: int = 0
    slots: Ids = field(default_factory=lambda: _NOTHING)
    rows: list[Tensor] = field(default_factory=list)
    """In the pieces that steps gave. To join them would copy a whole reply for each token."""
    row_count: int = 0
    state: Any = None
    """What a lane needs to go on after the computed tokens, besides the pool."""
    children: dict[Hashable, "Node"] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def path(self) -> list["Node"]:
        """From the first token down to this node."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def store(self, offset: int, rows: Tensor) -> None:
        if len(fresh := rows[self.first_read + self.row_count - offset :]):
            self.rows.append(fresh.clone())  # a view would keep the whole step's rows alive
            self.row_count += len(fresh)

    def cut_rows(self, count: int) -> list[Tensor]:
        """Keep the first `count` rows, and return the others."""
        pieces, self.rows, rest = self.rows, [], []
        self.row_count = min(self.row_count, count)
        for piece in pieces:
            self.rows += [piece[:count]] if count > 0 else []
            rest += [piece[max(count, 0) :]] if count < len(piece) else []
            count -= len(piece)
        return rest

    def split(self, at: int) -> "Node":
        """Move the first tokens to a new parent, and return it."""
        assert self.parent is not None
        read = max(at - self.first_read, 0)
        upper = Node(self.parent, self.key, self.ids[:at], min(self.first_read, at), self.users)
        upper.computed, upper.slots = min(self.computed, at), self.slots[:at]
        upper.rows, upper.row_count = self.rows, self.row_count
        self.rows = upper.cut_rows(read)
        self.row_count -= upper.row_count
        if self.computed <= at:
            upper.state, self.state = self.state, None
        if self.key is not None:
            self.parent.children[self.key] = upper
        self.parent, self.key = upper, int(self.ids[at])
        self.ids, self.slots = self.ids[at:], self.slots[at:]
        self.computed, self.first_read = max(self.computed - at, 0), max(self.first_read - at, 0)
        upper.children[self.key] = self
        return upper


class Prefixes:
    def __init__(self, pool: KeyPool, slot_bytes: int) -> None:
        self._pool, self._slot_bytes = pool, slot_bytes
        self._top = Node(None, None, _NOTHING, 0)
        # A node falls idle no earlier than its children, so the first is always a leaf.
        self._idle: OrderedDict[Node, int] = OrderedDict()
        self.cached_bytes = 0

    def hold(self, owner: Hashable, ids: Ids, first_read: int, branch: int | None = None) -> Node:
        """The node at which `ids` ends, among the sequences of one owner."""
        node = self._top.children.setdefault(owner, Node(self._top, owner, _NOTHING, 0))
        for part in np.split(ids, [branch]) if branch else [ids]:
            node, matched = _follow(node, part)
            if matched < len(part):
                rest = part[matched:]
                node = Node(node, int(rest[0]), rest, len(rest))
                node.parent.children[node.key] = node  # type: ignore[union-attr]
        for each in node.path():
            each.first_read = min(each.first_read, max(first_read, 0))
            first_read -= len(each)
            each.users += 1
            self.cached_bytes -= self._idle.pop(each, 0)
        return node

    def hold_alone(self, parent: Node, ids: Ids, first_read: int) -> Node:
        """A node that only its request knows, so that it can grow or be patched."""
        return Node(parent, None, ids, max(first_read, 0), users=1)

    def release(self, leaf: Node, cache_bytes: int) -> None:
        if leaf.key is None and cache_bytes:
            leaf = self._shared(leaf)
        for node in reversed(leaf.path()):
            node.users -= 1
            if node.users:
                continue
            if node.children or (cache_bytes and node.computed):
                self._idle[node] = size = self._size(node)
                self.cached_bytes += size
            else:
                self._free(node)
        if cache_bytes:
            self.shrink(cache_bytes)

    def shrink(self, cache_bytes: int) -> None:
        while self.cached_bytes > cache_bytes:
            node, size = self._idle.popitem(last=False)
            self.cached_bytes -= size
            self._free(node)

    def _shared(self, tail: Node) -> Node:
        """Put what was computed of a request's own node into the tree. Returns its new leaf."""
        assert tail.parent is not None
        held = len(tail.path()) - 1
        self._pool.give_back(tail.slots[tail.computed :])
        tail.ids, tail.slots = tail.ids[: tail.computed], tail.slots[: tail.computed]
        # A pass that was abandoned has left a row for a token that it did not finish.
        tail.cut_rows(tail.computed)
        parent, matched = _follow(tail.parent, tail.ids)
        for node in parent.path()[held:]:
            node.users += 1
            self.cached_bytes -= self._idle.pop(node, 0)
        if matched == len(tail):
            self._pool.give_back(tail.slots)
            return parent
        if matched:
            self._pool.give_back(tail.split(matched).slots)
        tail.parent, tail.key = parent, int(tail.ids[0])
        parent.children[tail.key] = tail
        return tail

    def _size(self, node: Node) -> int:
        tensors = [*node.rows, *(node.state.values() if isinstance(node.state, dict) else ())]
        held = sum(tensor.nbytes + _PIECE_BYTES for tensor in tensors)
        return _NODE_BYTES + held + len(node.slots) * (self._slot_bytes + 16)

    def _free(self, node: Node) -> None:
        assert node.parent is not None
        self._pool.give_back(node.slots)
        node.parent.children.pop(node.key, None)
        node.rows, node.row_count, node.state = [], 0, None


def _follow(node: Node, ids: Ids) -> tuple[Node, int]:
    """The node at which the tree stops matching `ids`, and how many it matched."""
    matched = 0
    while matched < len(ids) and (child := node.children.get(int(ids[matched]))) is not None:
        shared = shared_length(child.ids, ids[matched:])
        node = child.split(shared) if shared < len(child) else child
        matched += shared
    return node, matched
