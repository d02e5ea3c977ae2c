"""Every Python that starts with this folder on its path can be given a bug.

A function that `BUGS` names, as MODULE:CLASS.NAME, raises for as long as `BUG_FOLDER` has a file
of that name.
"""

import os
import sys
from importlib import import_module
from pathlib import Path


def plant(target):
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = import_module(module)
    for step in owners:
        owner = getattr(owner, step)
    sound, switch = getattr(owner, name), Path(os.environ["BUG_FOLDER"], target)

    def planted_bug(*arguments, **options):
        if switch.exists():
            raise ZeroDivisionError
        return sound(*arguments, **options)

    setattr(owner, name, planted_bug)


if sys.orig_argv[-1] in ("celery", "blocks"):
    for target in os.environ["BUGS"].split():
        plant(target)
