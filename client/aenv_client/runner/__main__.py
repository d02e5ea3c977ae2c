"""`aenv runner`: a runner for the whole fleet, with its settings in `AENV_SETTINGS`."""

import os
import resource
import signal
import sys
import threading

from kombu import Queue

from aenv_broker.app import App
from aenv_broker.errors import AenvError
from aenv_broker.logs import log_as_json
from aenv_broker.records.runners import new_runner_name
from aenv_broker.settings import Settings
from aenv_client.fleet import Fleet
from aenv_client.runner.service import running
from aenv_tasks.worker import make_worker

_STOPPING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def _answer_celery(redis_url: str, name: str) -> None:
    """Celery's worker sends the heartbeats, and takes `inspect` and `revoke`. It gets no tasks."""
    worker = make_worker(App(redis_url), name, [Queue("aenv.runners")])
    threading.Thread(target=worker.start, name="celery", daemon=True).start()


def main() -> None:
    name = new_runner_name("runner.")
    log_as_json("runner", runner=name)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each call under way takes one
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)  # in every thread that is to come
    try:
        settings = Settings.from_json(os.environ["AENV_SETTINGS"])
        with Fleet.connect(redis_url := settings.require_redis_url("a runner")) as fleet:
            _answer_celery(redis_url, name)
            with running(fleet, name, settings.runner.slots):
                signal.sigwait(_STOPPING)
    except AenvError as error:
        sys.exit(str(error))
    os._exit(0)  # without awaiting Celery's threads


if __name__ == "__main__":
    main()
