"""The errors that the client raises: each class in `aenv_broker.errors`. See docs/client.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aenv_broker.errors import *  # noqa: F403
else:
    from aenv_broker import errors as _errors

    # A star would also bring what is not public.
    __all__ = [
        name
        for name, kind in vars(_errors).items()
        if isinstance(kind, type) and issubclass(kind, _errors.AenvError)
    ]
    globals().update({name: getattr(_errors, name) for name in __all__})
