import signal
import subprocess
import sys

from aenv_workers.keeper.confinement.watchdog import PID_FILE
from aenv_workers.system.procfs import process_start_time

KEEPER = """
import os, pathlib, signal
from aenv_workers.keeper.confinement.watchdog import watchdog
with watchdog(pathlib.Path.cwd()):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_vmm_that_the_kernel_would_spare_dies_with_its_keeper_but_not_its_pids_heir(tmp_path):
    with subprocess.Popen(["sleep", "30"]) as vmm, subprocess.Popen(["sleep", "30"]) as heir:
        for folder, pid, later in ((tmp_path / "a", heir.pid, 1), (tmp_path / "b", vmm.pid, 0)):
            folder.mkdir()
            (folder / PID_FILE).write_text(f"{pid} {process_start_time(pid) - later}\n")
        keeper = subprocess.run([sys.executable, "-c", KEEPER], cwd=tmp_path, timeout=30)
        assert (keeper.returncode, vmm.wait(20)) == (-signal.SIGKILL, -signal.SIGKILL)
        heir.terminate()
        assert heir.wait(20) == -signal.SIGTERM
