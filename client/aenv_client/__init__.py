"""The aenv client. What this module exports, and `aenv_client.errors`, is the public interface.

Each row imports only from the rows below it, which import-linter enforces.

cli/, integrations/       the `aenv` command; environments for other projects' agents
_public                   the list of what is exported
audit/, report/           checking a set of tasks; results as a page
runner/                   the Celery worker that carries out batches and signatures
fleet                     `Fleet`, the way in
batches/, signatures, lookup      `Batch`; `Fleet.tasks`; finding an operation by its id
rollouts/                 running many episodes, and grading them
sandbox, builds           `Sandbox`; builds in the stages of E2B's API
files/, process, shell, ports, tunnel, snapshot, templates/, store      a user's other handles
_placement/               which node a new sandbox goes to
jobs                      leases that sandboxes and snapshots belong to
_transport/               how a call reaches a node, and its result comes back
operation, errors, _stack       what each call returns or raises; starting a local stack
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aenv_client._public import *  # noqa: F403
else:
    # On first use, so that the `aenv` command imports only what it needs.

    def __getattr__(name: str) -> object:
        if name == "__all__" or name[:1].isupper():
            public = vars(import_module("aenv_client._public"))
            names = sorted(each for each in public if each[0].isupper())
            globals().update({each: public[each] for each in names}, __all__=names)
        if name == "errors":
            import_module("aenv_client.errors")
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "errors"]
