import signal
import subprocess
import sys

from aenv_workers.keeper.confinement.watchdog import PID_FILE

KEEPER = """
import os, pathlib, signal
from aenv_workers.keeper.confinement.watchdog import watchdog
with watchdog(pathlib.Path.cwd()):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_vmm_that_the_kernel_would_spare_dies_with_its_keeper(tmp_path):
    with subprocess.Popen(["sleep", "30"]) as vmm:
        (tmp_path / "vm").mkdir()
        (tmp_path / "vm" / PID_FILE).write_text(f"{vmm.pid}\n")
        keeper = subprocess.run([sys.executable, "-c", KEEPER], cwd=tmp_path, timeout=30)
        assert (keeper.returncode, vmm.wait(20)) == (-signal.SIGKILL, -signal.SIGKILL)
