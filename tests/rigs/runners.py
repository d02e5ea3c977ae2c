"""`aenv runner`, and a Celery worker of a user's own, each as a process beside a fleet."""

import os
import subprocess
import sys
from contextlib import contextmanager

from tests.rigs.embedded import Embedded
from tests.rigs.paths import CHECKOUT
from tests.rigs.waiting import eventually


class Runner(Embedded):
    def __init__(self, folder, redis_url, **variables):
        super().__init__(folder)
        folder.mkdir(exist_ok=True)
        self.env |= {"AENV_REDIS_URL": redis_url, "TMPDIR": str(folder), **variables}
        self.log = folder / "runner.log"

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [self.program, "runner"], cwd=self.home, env=self.env, stdout=log, stderr=log
            )

    def kill(self):
        self.process.kill()
        self.process.wait(60)

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()


@contextmanager
def running_runner(folder, fleet, **variables):
    before = set(fleet.runners().get())
    (runner := Runner(folder, fleet._session.redis_url, **variables)).start()
    try:
        eventually(lambda: set(fleet.runners().get()) - before)
        yield runner
    finally:
        runner.stop()


@contextmanager
def running_celery(module, queues, log, **variables):
    command = [sys.executable, "-m", "celery", "-A", module, "worker", "-Q", queues]
    command += ["--pool", "threads", "--without-mingle", "--without-gossip"]
    with (
        log.open("ab") as output,
        subprocess.Popen(
            command, cwd=CHECKOUT, env=os.environ | variables, stdout=output, stderr=output
        ) as worker,
    ):
        try:
            yield worker
        finally:
            worker.kill()
