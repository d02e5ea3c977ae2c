"""Starts in every Python of a grader's sandbox, as `aenv_monitor`, before any of the agent's code.

It is written for Python 3.6 and later, and imports little until it is needed. PYTEST_DONT_REWRITE
"""

import os
import sys

from . import imports, plan, process

TYPE_CHECKING = False
if TYPE_CHECKING:
    import pytest


def pytest_load_initial_conftests(early_config: "pytest.Config") -> None:
    if not process.is_inside_a_test():
        from .recorder import Recorder

        early_config.pluginmanager.register(Recorder(early_config))


if __name__ == plan.PACKAGE and plan.ISOLATED not in os.environ:
    plan.load()
    sys.meta_path.insert(0, imports.finder)
    if plan.isolate:
        from . import isolation

        isolation.start()
    _script = process.test_script()
    if _script:
        from . import scripts

        scripts.Guard(_script)
