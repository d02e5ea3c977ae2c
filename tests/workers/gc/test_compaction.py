"""Which layers are merged."""

import math

from aenv_workers.blockserver.calls import LayerUse
from aenv_workers.gc.compaction import choose

MIB = 1 << 20


def use(size, live, overwritten=None):
    overwritten = size - live if overwritten is None else overwritten
    return LayerUse(size=size * MIB, live=live * MIB, overwritten=overwritten * MIB)


def test_a_layer_of_its_own_goes_once_a_third_of_it_is_dead():
    uses = {"dead": use(30, 0), "worn": use(30, 20, 0), "sound": use(30, 21), "top": use(9, 9)}
    assert choose(uses, own=uses) == {"dead", "worn"}


def test_what_siblings_may_share_is_copied_only_for_less_than_was_written_over_it():
    uses = {"deleted": use(100, 40, 0), "worn": use(100, 60), "replaced": use(100, 40)}
    assert choose(uses | {"sliver": use(100, 1, 0)}, own=()) == {"replaced", "sliver"}


def test_small_layers_of_its_own_go_with_a_merge_that_frees_far_more():
    uses = {"inherited": use(1, 1), "small": use(1, 1), "dead": use(32, 0), "top": use(32, 32)}
    assert choose(uses, own=uses.keys() - {"inherited"}) == {"small", "dead"}


def test_a_small_gain_is_not_worth_a_copy():
    assert choose({"small": use(1, 0), "top": use(1, 1)}, own={"small", "top"}) == set()


def test_a_chain_that_only_grows_stays_shallow_and_is_seldom_copied():
    turns, uses, copied = 1000, {"inherited": use(5, 5)}, 0
    for turn in range(turns):
        uses[f"turn {turn}"] = use(1, 1)
        if chosen := choose(uses, own=uses.keys() - {"inherited"}):
            copied += (size := sum(uses.pop(name).live for name in chosen) // MIB)
            uses[f"merge {turn}"] = use(size, size)
        assert len(uses) <= 7 and "inherited" in uses
    assert copied < turns * math.log2(turns)


def test_a_long_line_of_forks_is_flattened_but_for_its_largest_layers():
    uses = {f"generation {n}": use(n, n) for n in range(1, 34)}
    assert choose(uses, own=()) == {f"generation {n}" for n in range(1, 18)}
