"""The commands that a call costs Redis are counted, as timing it would depend on the host."""

import asyncio

from tests.rigs.redis_server import running_redis
from tests.rigs.simulation import WORKLOADS, Simulation


def test_no_call_takes_more_commands_in_a_fleet_ten_times_the_size(tmp_path):
    async def count_commands(url, nodes):
        async with Simulation.of(url, nodes, records_a_node=20) as fleet:
            costs = {name: await fleet.measure(load, 20) for name, load in WORKLOADS.items()}
        return {name: cost.commands for name, cost in costs.items()}

    with running_redis(tmp_path) as url:
        small, large = (asyncio.run(count_commands(url, nodes)) for nodes in (20, 200))
    assert {name: large[name] for name in small if large[name] > 1.25 * small[name]} == {}
