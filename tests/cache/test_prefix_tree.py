import random

import numpy as np
import pytest
import torch

from kimi_hf.cache.prefix_tree import PrefixTree

STATE = 800  # bytes of a snapshot. A token has 16.


def add(tree, keys, *snapshots, scope=None):
    """A token's entry, and a snapshot, are the running sum of the keys."""
    sums = torch.tensor(keys).cumsum(0)
    states = {length: {1: [sums[length - 1].repeat(50)] * 2} for length in snapshots} or {len(keys): {}}
    tree.add(scope, np.array(keys), lambda start, end: {0: [sums[start:end].clone()] * 2}, states)


@pytest.mark.parametrize("size", [10**6, 6000])
@pytest.mark.parametrize("needs_snapshots", [False, True])
def test_whatever_it_gives_is_that_of_the_prompt(size, needs_snapshots):
    draw, tree, added = random.Random(size), PrefixTree(size), [[]]
    for _ in range(200):
        earlier = draw.choice(added)
        keys = earlier[: draw.randint(0, len(earlier))] + [draw.randrange(3) for _ in range(draw.randint(1, 9))]
        usable, shared = tree.match(None, np.array(keys))
        if size == 10**6:
            assert shared == max(n for x in added for n in range(len(keys) + 1) if x[:n] == keys[:n])
        if usable:
            row = tree.get(None, np.array(keys[:usable]))
            assert row.tokens[0][1].tolist() == np.cumsum(keys[:usable]).tolist()
            assert not needs_snapshots or row.states[1][0][0] == sum(keys[:usable])
        add(tree, keys, *({draw.randint(1, len(keys)), len(keys)} if needs_snapshots else ()))
        added.append(keys)
        assert tree.size == sum(node.nbytes for _, node in tree._edges()) <= size
        assert tree.match("another", np.array(keys)) == (0, 0)


def test_old_snapshots_go_before_whole_conversations():
    tree = PrefixTree(8 * 5 * STATE + 8 * 40 * 16)
    talks = [[7] * 20 + [agent] * 20 for agent in range(8)]
    for length in range(22, 41, 2):
        for keys in talks:
            add(tree, keys[:length], 20, length)
    assert [tree.match(None, np.array(keys)).usable for keys in talks] == [40] * 8
    assert tree.match(None, np.array([7] * 20 + [99])).usable == 20
