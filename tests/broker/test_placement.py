"""Placement on a real Redis, among nodes that are only records."""

import asyncio
import random
from collections import Counter
from contextlib import nullcontext

import pytest

from aenv_broker.errors import (
    InvalidRequest,
    NoCapacity,
    NoCompatibleNode,
    NodeUnavailable,
    NotFound,
)
from aenv_broker.models import Platform
from aenv_broker.records import placement
from aenv_broker.records.placement import Demand
from tests.rigs.paper_fleet import PLATFORM, PaperFleet, sandbox_ids
from tests.rigs.redis_server import running_redis


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    with running_redis(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture
def run(redis_url):
    async def run(scenario):
        async with PaperFleet.empty(redis_url) as fleet:
            await scenario(fleet)

    return lambda scenario: asyncio.run(run(scenario))


def test_racing_placements_fill_each_node_exactly(run):
    async def scenario(fleet):
        await fleet.add("a", 4, microvms=1)
        await fleet.add("b", 6)
        await fleet.add("c", 99, allocated_mb=100, max_allocated_mb=1100)
        answers = await asyncio.gather(*(fleet.place(memory_mb=500) for _ in range(14)))
        assert Counter(answers) == {"a": 3, "b": 6, "c": 2, "": 3}

    run(scenario)


def test_the_least_loaded_node_is_chosen_by_microvms_and_by_memory(run):
    async def scenario(fleet):
        await fleet.add("a", 100, microvms=30)
        await fleet.add("b", 10, microvms=2)
        assert await fleet.place() == "b"
        await fleet.add("b", 10, allocated_mb=900, max_allocated_mb=2000)
        assert await fleet.place() == "a"
        await fleet.add("a", 100, microvms=30, pressure=0.9)
        assert await fleet.place() == "b"

    run(scenario)


def test_a_sandbox_of_no_stated_size_counts_as_the_nodes_default(run):
    async def scenario(fleet):
        await fleet.add("a", 9, default_mb=400, max_allocated_mb=1000)
        assert [await fleet.place() for _ in range(3)] == ["a", "a", ""]

    run(scenario)


def test_only_a_node_with_the_labels_and_the_platform_will_do(run):
    async def scenario(fleet):
        newer = PLATFORM.model_copy(update={"version": "10.0"})
        await fleet.add("a", 9, labels={"zone": "1", "disk": "ssd"}, microvms=5)
        await fleet.add("b", 9, labels={"zone": "1"}, microvms=1)
        await fleet.add("c", 9, labels={"zone": "é:2", "disk": "ssd"}, platform=newer)
        assert await fleet.place(labels={"zone": "1", "disk": "ssd"}) == "a"
        assert await fleet.place(labels={"zone": "é:2"}) == "c"
        assert await fleet.place(platform=PLATFORM) == "b"
        with pytest.raises(NoCompatibleNode, match=r"runs qemu 7\.2.* c runs qemu 10"):
            await fleet.place(platform=PLATFORM, labels={"zone": "é:2"})
        with pytest.raises(NodeUnavailable, match="no running node has the labels zone=3"):
            await fleet.place(labels={"zone": "3"})
        with pytest.raises(NodeUnavailable, match="node b does not have the labels disk=ssd"):
            await fleet.place(node="b", labels={"disk": "ssd"})

        await fleet.add("a", 9, labels={"zone": "3"})
        assert await fleet.place(labels={"zone": "3"}) == "a"
        assert await fleet.place(labels={"zone": "1"}) == "b"

    run(scenario)


def test_a_node_that_has_the_source_is_preferred_until_it_is_well_ahead(run):
    async def scenario(fleet):
        await fleet.add("a", 60)
        await fleet.add("b", 60)
        assert await fleet.place(source="tools", node="b") == "b"
        assert "".join([await fleet.place(source="tools") for _ in range(10)]) == "bbbbbbbaaa"
        assert await fleet.place(source="other") == "a"
        assert await fleet.place(source="snapshot", near="b") == "b"

    run(scenario)


def test_dead_and_draining_nodes_are_left_out(run):
    async def scenario(fleet):
        for name, microvms in (("a", 0), ("b", 1), ("c", 2)):
            await fleet.add(name, 9, microvms=microvms)
        await fleet.redis.delete("aenv:node:a")
        await fleet.nodes.set_draining("b", True)
        await fleet.nodes.withdraw("b")
        await fleet.add("b", 9)  # a restart does not end it
        assert await fleet.place(near="b") == await fleet.nodes.any() == "c"
        listed = [(n.id, n.draining, n.microvms) for n in await fleet.nodes.all()]
        assert listed == [("b", True, 0), ("c", False, 2)]
        for node, reason in (("a", "it is down"), ("b", "is draining")):
            with pytest.raises(NodeUnavailable, match=reason):
                await fleet.place(node=node)
        with pytest.raises(NotFound):
            await fleet.nodes.set_draining("a", True)
        await fleet.nodes.set_draining("b", False)
        assert await fleet.place() == "b"

    run(scenario)


def test_a_group_is_spread_and_reserved_whole_or_not_at_all(run):
    async def scenario(fleet):
        for name in "abc":
            await fleet.add(name, 4, microvms=2 * (name == "c"))
        assert await fleet.place(11) == ""
        assert Counter(await fleet.place(7)) == {"a": 3, "b": 3, "c": 1}
        assert await fleet.place(2, node="a") == ""
        assert sorted(await fleet.place(3)) == ["a", "b", "c"]
        with pytest.raises(NoCapacity, match="hold 12 and not 13"):
            await fleet.place(13)
        with pytest.raises(InvalidRequest, match="memory_mb"):
            await fleet.place(memory_mb=1 << 41)

    run(scenario)


def test_a_reservation_becomes_load_or_is_given_back_or_lapses(run):
    async def scenario(fleet):
        await fleet.add("a", 3)
        started, unwanted, forgotten = demand = sandbox_ids(3)
        for _ in range(2):  # as when a reply is lost
            assert (await fleet.placement.ask(Demand(demand))).nodes == ["a"] * 3
        await fleet.store(started, "a", microvms=1)
        assert await fleet.place() == ""
        await fleet.placement.unreserve([unwanted, started])
        assert [await fleet.place() for _ in range(2)] == ["a", ""]
        await fleet.redis.zincrby(
            "aenv:reservation-ends", -placement.RESERVATION_SECONDS, forgotten
        )
        assert [await fleet.place() for _ in range(2)] == ["a", ""]
        await fleet.store(started, "a", microvms=0, state="killed", revision=1)
        assert [await fleet.place() for _ in range(2)] == ["a", ""]

    run(scenario)


def test_room_is_kept_for_whoever_waits_but_only_on_nodes_that_suit_them(run):
    async def scenario(fleet):
        await fleet.add("a", 4, labels={"disk": "ssd"}, microvms=1)
        await fleet.add("b", 4, microvms=3)
        group = Demand(sandbox_ids(4), labels={"disk": "ssd"})
        ticket = (await fleet.placement.ask(group)).ticket
        await fleet.placement.stand("group", group.kind, ticket)
        assert [await fleet.placement.is_awaited(node) for node in "ab"] == [True, False]
        assert [await fleet.place() for _ in range(2)] == ["b", ""]
        assert (await fleet.placement.ask(Demand(sandbox_ids(1)))).behind == ticket

        assert await fleet.placement.reserve_now(Demand(["resumed"])) == "a"
        await fleet.placement.unreserve(["resumed"])
        await fleet.add("a", 4, labels={"disk": "ssd"})
        assert (await fleet.placement.ask(group, ticket)).nodes == ["a"] * 4

    run(scenario)


@pytest.mark.parametrize("seed", range(3))
def test_random_use_never_overfills_a_node_and_leaves_nothing_reserved(run, seed):
    async def scenario(fleet):
        rng, limits, held = random.Random(seed), {"a": 3, "b": 5, "c": 8}, {}
        for name, limit in limits.items():
            await fleet.add(name, limit)
        for _ in range(150):
            if rng.random() < 0.5:
                ids, only = sandbox_ids(rng.randint(1, 3)), rng.choice([None, None, *limits])
                used = Counter(held.values())
                free = sum(limits[n] - used[n] for n in limits if only in (None, n))
                nodes = (await fleet.placement.ask(Demand(ids, 128, node=only, source="s"))).nodes
                assert len(nodes) == (len(ids) if free >= len(ids) else 0)
                held |= zip(ids, nodes, strict=False)
                assert not Counter(held.values()) - Counter(limits)
            elif held:
                del held[sandbox := rng.choice(list(held))]
                await fleet.placement.unreserve([sandbox])
        await fleet.placement.unreserve(held)
        assert Counter(await fleet.place(16)) == limits

    run(scenario)


def firecracker(version="1.17.0", snapshot_format="12.0.0", cpu="Ice Lake", **more):
    usual = {"vmm": "firecracker", "accelerator": "kvm", "architecture": "x86_64"}
    return Platform(**usual, version=version, snapshot_format=snapshot_format, cpu=cpu, **more)


T2CL = {"cpu_template": "T2CL on GenuineIntel"}


@pytest.mark.parametrize(
    ("made_on", "node", "is_placed"),
    [
        (firecracker(), firecracker("1.17.1"), True),
        (firecracker("1.16.1", "10.0.0"), firecracker("1.16.2", "11.0.0"), False),
        (firecracker("1.13.2", "8.0.0"), firecracker("1.14.4", "8.0.0"), False),
        (firecracker(), firecracker(cpu="Cascade Lake"), False),
        (firecracker(**T2CL), firecracker(cpu="Cascade Lake", **T2CL), True),
        (firecracker(**T2CL), firecracker(cpu="Cascade Lake"), False),
        (firecracker(**T2CL), firecracker(cpu_template="T2 on GenuineIntel"), False),
        (firecracker(), firecracker(**T2CL), True),
        (firecracker(), firecracker(cpu="Cascade Lake", **T2CL), False),
        (
            firecracker("1.15.1", ""),
            firecracker("1.15.1", "9.0.0", host_kernel="6.8", **T2CL),
            True,
        ),
        (firecracker("1.15.1", ""), firecracker(), False),
    ],
)
def test_where_a_snapshot_of_firecracker_may_go(run, made_on, node, is_placed):
    async def scenario(fleet):
        await fleet.add("a", 9, platform=node)
        with nullcontext() if is_placed else pytest.raises(NoCompatibleNode):
            assert await fleet.place(platform=made_on) == "a"

    run(scenario)
    assert node.can_restore(made_on) == is_placed


def test_a_like_kernel_is_preferred_and_another_will_do(run):
    async def scenario(fleet):
        before, after = firecracker(host_kernel="6.1"), firecracker(host_kernel="6.12")
        await fleet.add("a", 9, platform=before, microvms=7)
        await fleet.add("b", 9, platform=after)
        assert [await fleet.place(platform=before) for _ in range(3)] == ["a", "a", "b"]
        await fleet.add("a", 9, platform=after)
        assert await fleet.place(platform=before, node="a") == "a"
        assert await fleet.place(platform=before) == "b"

    run(scenario)
