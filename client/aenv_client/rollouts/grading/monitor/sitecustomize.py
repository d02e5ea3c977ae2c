"""Starts the monitor in an environment that the command made, and so has no `.pth` file of ours."""

import os
import sys

if sys.version_info >= (3, 6):  # noqa: UP036
    __import__("aenv_monitor")

# Make way for the system's own.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError:
    sys.modules[__name__] = _this
