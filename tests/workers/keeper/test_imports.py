import subprocess
import sys

KEEPER = """
import sys, aenv_workers.__main__, aenv_workers.keeper.node, aenv_workers.network.host
print({"dns", "numpy", "pyroute2"} & set(sys.modules))
"""


def test_the_keeper_is_spared_the_heavy_imports():
    assert subprocess.check_output([sys.executable, "-c", KEEPER], timeout=60) == b"set()\n"
