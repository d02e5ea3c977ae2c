"""The process that `aenv bench` becomes."""

import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from aenv_bench import host, peers, results
from aenv_bench.groups import calls, crowd, disk, memory, snapshots, starts
from aenv_bench.results import Report
from aenv_bench.rig import Rig
from aenv_broker.errors import AenvError, InvalidRequest, SetupError
from aenv_broker.settings import Settings
from aenv_client.cli import display
from aenv_tasks.benchmarking import BenchOptions

_GROUPS = {
    "host": host.measure,
    "calls": calls.measure,
    "starts": starts.measure,
    "snapshots": snapshots.measure,
    "disk": disk.measure,
    "memory": memory.measure,
    "crowd": crowd.measure,
}
_GROUP_SECONDS = 6 * 3600

Writer = Callable[[Report], object]


async def measure(options: BenchOptions, settings: Settings, writers: list[Writer]) -> None:
    """Files are written after each group, so a run that is cut short keeps what it has found."""
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    with tempfile.TemporaryDirectory(prefix="aenv-bench-") as folder:
        rig = Rig(options, settings, Path(folder))
        try:
            await rig.start()
            cpus, kernel = len(os.sched_getaffinity(0)), os.uname().release
            platform = rig.node.platform
            report = Report(platform=platform, cpus=cpus, kernel=kernel, options=options, rows=[])
            print(f"{platform}, {cpus} CPUs, Linux {kernel}\n\n{results.HEADINGS}", flush=True)
            for group in dict.fromkeys(options.groups):
                async with asyncio.timeout(_GROUP_SECONDS):
                    async for row in _GROUPS[group](rig):
                        report.rows.append(row)
                        print(results.line(row), flush=True)
                for write in writers:
                    write(report)
            for table in filter(None, (results.stages(report.rows), peers.table(report))):
                print(f"\n{table}")
        finally:
            await rig.stop()


def writers_for(options: BenchOptions) -> list[Writer]:
    """What would keep a file from being written is found now, and not after the measuring."""
    writers: list[Writer] = []
    for file in filter(None, (options.json_file, options.plot_file)):
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise InvalidRequest(f"cannot write {file}")
    if json_file := options.json_file:
        writers.append(lambda report: json_file.write_text(report.model_dump_json(indent=2)))
    if plot_file := options.plot_file:
        try:
            from aenv_bench import plot
        except ImportError:
            raise SetupError("--plot needs matplotlib: install the `plot` extra") from None
        plot.require_known_format(plot_file)
        writers.append(lambda report: plot.draw(report, plot_file))
    return writers


def main() -> None:
    options = BenchOptions.from_json(sys.argv[1])
    settings = Settings.from_json(os.environ.pop("AENV_SETTINGS"))
    try:
        asyncio.run(measure(options, settings, writers_for(options)))
    except AenvError as error:
        display.complain(error)
        sys.exit(1)
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit(130)


if __name__ == "__main__":
    main()
