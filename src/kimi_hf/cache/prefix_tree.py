"""Prompts that have been read, in host memory. Those that start alike share the tokens that they have in common.

Attention's entries can be cut anywhere. KDA's state and a sliding window cannot, so a prompt goes on from a snapshot.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from transformers import Cache

from .row_states import Entries, RowState, between, on_host, row_of, snapshots_of

_MOST_NODES = 4096
_LATEST_SNAPSHOTS = 3  # of a conversation: after its reply, and before that, for a client that changes the reply


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    differs = a[: len(b)] != b[: len(a)]
    return int(differs.argmax()) if differs.any() else len(differs)


class Match(NamedTuple):
    usable: int  # tokens that need not be read
    shared: int  # tokens that the tree has. Where they are more, prompts part without a snapshot.


@dataclass(eq=False)
class _Node:
    end: int  # its tokens, with all before them
    keys: np.ndarray
    tokens: Entries
    states: Entries | None = None  # after its last token
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their first key
    used: int = 0

    @property
    def nbytes(self) -> int:
        return _nbytes(self.tokens) + _nbytes(self.states or {})


def _nbytes(entries: Entries) -> int:
    return sum(x.nbytes for pair in entries.values() for x in pair)


class PrefixTree:
    """A radix tree of prompts, by the keys of `token_keys`. Prompts of different `scope`s share nothing."""

    def __init__(self, max_size: int) -> None:
        self.max_size, self._clock = max_size, 0
        self._needs_snapshots = True  # unless a snapshot turns out to be empty
        self.clear()

    def clear(self) -> None:
        self._roots: dict[Hashable, _Node] = {}
        self.size = self._nodes = 0

    def match(self, scope: Hashable, keys: np.ndarray) -> Match:
        path, shared = self._walk(scope, keys)
        snapshots = (node.end for node in path if node.states is not None and node.end <= shared)
        return Match(max(snapshots, default=0) if self._needs_snapshots else shared, shared)

    def get(self, scope: Hashable, keys: np.ndarray) -> RowState:
        """Gives the row with these keys, all of which `match` has found usable."""
        path, length = self._walk(scope, keys)
        self._touch(path)
        parts = [between(node.tokens, 0, length - node.end + len(node.keys)) for node in path]
        joined = {index: [*map(torch.cat, zip(*(x[index] for x in parts), strict=True))] for index in parts[0]}
        return RowState(length, dict(joined), path[-1].states or {})

    def add(
        self,
        scope: Hashable,
        keys: np.ndarray,
        tokens: Callable[[int, int], Entries],  # gives host copies of those from a start to an end
        snapshots: Mapping[int, Entries],  # in host memory, after so many tokens
    ) -> None:
        if not self.max_size or not len(keys):
            return
        try:
            if (shared := self._walk(scope, keys)[1]) < len(keys):
                new = _Node(len(keys), keys[shared:].copy(), tokens(shared, len(keys)))
                self._node_at(scope, keys[:shared]).children[int(keys[shared])] = new
                self.size, self._nodes = self.size + new.nbytes, self._nodes + 1
            for length, states in snapshots.items():
                self._needs_snapshots = bool(states)
                if states and (node := self._node_at(scope, keys[:length])).states is None:
                    node.states, self.size = states, self.size + _nbytes(states)
            self._touch(self._walk(scope, keys)[0])
        finally:
            self._trim()

    def add_cache(self, scope: Hashable, keys: np.ndarray, cache: Cache) -> None:
        """Adds the first tokens of a dynamic cache of one row, as many as there are `keys`."""
        if self.max_size:
            row, snapshots = row_of(cache), {at: x for at, x in snapshots_of(cache).items() if at <= len(keys)}
            if len(keys) == row.length or not row.states:
                snapshots[len(keys)] = snapshots.get(len(keys)) or on_host(row.states)
            self.add(scope, keys, lambda start, end: on_host(between(row.tokens, start, end)), snapshots)

    def _walk(self, scope: Hashable, keys: np.ndarray) -> tuple[list[_Node], int]:
        """Gives the nodes that hold the start of `keys`, and that start's length. The last node may hold more."""
        node, path, shared = self._roots.get(scope), list[_Node](), 0
        while node is not None and shared == node.end < len(keys) and (node := node.children.get(int(keys[shared]))):
            path.append(node)
            shared += shared_length(node.keys, keys[shared:])
        return path, shared

    def _touch(self, path: list[_Node]) -> None:
        self._clock += 1
        for node in path:
            node.used = self._clock

    def _node_at(self, scope: Hashable, keys: np.ndarray) -> _Node:
        """Gives the node that ends with these keys, which the tree has, and splits one if need be."""
        if not len(keys):
            return self._roots.setdefault(scope, _Node(0, keys.copy(), {}))
        node = self._walk(scope, keys)[0][-1]
        if node.end > len(keys):  # copies, since a view would keep the memory of a part that is dropped
            at = len(keys) - node.end
            first, second = on_host(between(node.tokens, 0, at)), on_host(between(node.tokens, at, None))
            rest = _Node(node.end, node.keys[at:], second, node.states, node.children, node.used)
            node.end, node.keys, node.tokens, node.states = len(keys), node.keys[:at], first, None
            node.children, self._nodes = {int(rest.keys[0]): rest}, self._nodes + 1
        return node

    def _trim(self) -> None:
        """Drops old snapshots first, and then the conversations that were used longest ago."""
        if self.size > self.max_size:
            for node in sorted(self._with_old_snapshots(), key=lambda node: (node.used, node.end)):
                if self.size > self.max_size:
                    self.size, node.states = self.size - _nbytes(node.states or {}), None
        if self.size <= self.max_size and self._nodes <= _MOST_NODES:
            return
        # A node was used no earlier than those below it, so it is a leaf when its turn comes.
        for parent, node in sorted(self._edges(), key=lambda edge: (edge[1].used, -edge[1].end)):
            useless = self._needs_snapshots and node.states is None and not node.children
            if useless or self.size > self.max_size or self._nodes > _MOST_NODES:
                del parent.children[int(node.keys[0])]
                self.size, self._nodes = self.size - node.nbytes, self._nodes - 1
        self._roots = {scope: root for scope, root in self._roots.items() if root.children}

    def _edges(self) -> Iterator[tuple[_Node, _Node]]:
        """Yields each (parent, node) pair, after the pair in which that parent is the node."""
        parents = list(self._roots.values())
        for parent in parents:
            parents += parent.children.values()
            yield from ((parent, node) for node in parent.children.values())

    def _with_old_snapshots(self) -> list[_Node]:
        """Gives the nodes with old snapshots: not a path's first or latest ones, nor those where conversations part."""
        edges, later, earlier = list(self._edges()), dict[_Node, int](), set[_Node]()
        for parent, node in edges:
            if parent.states is not None or parent in earlier:
                earlier.add(node)
        for parent, node in reversed(edges):
            later[parent] = max(later.get(parent, 0), later.get(node, 0) + (node.states is not None))

        def parts(node: _Node) -> bool:  # a reply that its client has changed is a dead end, with one snapshot
            return sum(later.get(x, 0) + (x.states is not None) > 1 for x in node.children.values()) > 1

        held = (node for _, node in edges if node.states is not None and node in earlier)
        return [node for node in held if later.get(node, 0) >= _LATEST_SNAPSHOTS and not parts(node)]
