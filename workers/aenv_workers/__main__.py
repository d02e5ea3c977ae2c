"""The node's processes. The `aenv` command starts them, with their settings in `AENV_SETTINGS`.

Each imports only what it needs, as most of a process's start-up is imports.
"""

import asyncio
import logging
import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

from aenv_broker.errors import AenvError, FleetConflict, as_aenv_error
from aenv_broker.home import Home, cache_from_environment, noting_refusal
from aenv_broker.logs import log_as_json
from aenv_broker.settings import Settings
from aenv_workers.system.configuration import NodeConfiguration

_NODE_PARTS = {"node": "keeper", "blocks": "blocks", "celery": "worker", "gc": "collector"}


def run(role: str, settings: Settings) -> None:
    match role:
        case "stack":
            from aenv_workers.keeper.stack import run_stack

            asyncio.run(run_stack(Home.from_environment(), settings, *map(int, sys.argv[2:])))
        case "sweep":
            from aenv_workers.keeper.node import sweep
            from aenv_workers.network import host

            asyncio.run(sweep(Home.from_environment(), host.sweep))
        case "node":
            from aenv_workers.keeper.node import run_keeper
            from aenv_workers.network import host

            _provide_native(settings)
            run_keeper(NodeConfiguration.of(settings), host.sweep)
        case "blocks":
            import uvloop

            from aenv_workers.blockserver.server import run_block_server
            from aenv_workers.store.repository import open_repository

            layout = NodeConfiguration.of(settings).layout
            serving = run_block_server(layout, open_repository(settings.storage), settings)
            uvloop.new_event_loop().run_until_complete(serving)  # `run` would await its threads
        case "celery":
            from aenv_workers.worker.consumer import run_workers

            configuration = NodeConfiguration.of(settings)
            with noting_refusal(configuration.layout.refusal_file):
                run_workers(configuration)
        case "gc":
            from aenv_workers.worker.collections import run_collector

            asyncio.run(run_collector(NodeConfiguration.of(settings)))
        case "flower":
            from aenv_workers.flower_server import run_flower

            asyncio.run(run_flower(settings))
        case "doctor":
            from aenv_workers.doctor import examine

            print(examine(settings).model_dump_json())
        case "export-guest" | "export-new-guest":
            from aenv_workers.boot_files.transfer import export_files

            afresh = role == "export-new-guest"
            export_files(Path(sys.argv[2]), cache_from_environment(), settings, afresh=afresh)
        case "import-guest":
            from aenv_workers.boot_files.transfer import import_files

            print(import_files(Path(sys.argv[2]), cache_from_environment(), settings))
        case "fetch-native":
            from aenv_workers.boot_files.fleet import provide_native

            provide_native(cache_from_environment(), settings)
        case "fetch-firecracker":
            from aenv_workers.vmm.firecracker.release import fetch_release

            print(fetch_release(cache_from_environment()))


def _provide_native(settings: Settings) -> None:
    """In another process, as a keeper must stay small and have only one thread."""
    from aenv_workers.system import native

    if not (cache_from_environment() / native.entry()).is_dir():
        from aenv_workers.system.processes import own_command
        from aenv_workers.system.tools import run_tool

        run_tool(own_command("fetch-native"), purpose="get the node's C code", timeout=600)


def _die_with_thread(failure: threading.ExceptHookArgs) -> None:
    """Without it the process would only seem alive, and guests would hang. It is restarted."""
    logging.getLogger(__package__).error("a thread failed", exc_info=failure.exc_value)
    os._exit(1)


def _exit(status: int) -> NoReturn:
    """Without awaiting the threads that are still trying to reach Redis or S3."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main() -> None:
    threading.excepthook = _die_with_thread
    role = sys.argv[1]
    try:
        settings = Settings.from_json(os.environ["AENV_SETTINGS"])
        if role in _NODE_PARTS:
            log_as_json(_NODE_PARTS[role], node=NodeConfiguration.of(settings).node)
        else:
            log_as_json(role)
        run(role, settings)
    except (AenvError, OSError) as error:
        failure = as_aenv_error(error)
        is_for_user = role == "node" and isinstance(failure, FleetConflict)  # of `aenv worker`
        print(f"{failure} [{failure.code}]" if is_for_user else failure, file=sys.stderr)
        _exit(1)
    except Exception:
        logging.getLogger(__package__).exception("%s failed", role)
        _exit(1)
    _exit(0)


if __name__ == "__main__":
    main()
