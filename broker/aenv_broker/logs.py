"""Logs as JSON lines, which hold nothing that a caller or a guest wrote."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

from kombu.exceptions import OperationalError
from redis import RedisError

from aenv_broker.errors import AenvError, SandboxFailed
from aenv_broker.tracing import subject

_OURS = ("aenv_broker", "aenv_tasks", "aenv_workers", "aenv_client", "aenv_gateway")
_WITHHELD = "..."
_WRAPPERS = (AenvError, SandboxFailed)  # they can quote any other error, or a guest's console


def log_as_json(part: str, **ids: str) -> None:
    """To stderr. A call may add to its line with `extra={"fields": {...}}`."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines({"part": part, **ids}))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # never shown
    for package in _OURS:
        logging.getLogger(package).setLevel(logging.INFO)


class JsonLines(logging.Formatter):
    def __init__(self, fields: dict[str, str]) -> None:
        super().__init__()
        self._fields = fields

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **self._fields,
            **subject(),
            "message": _message(record),
            **getattr(record, "fields", {}),
        }
        if not record.name.startswith(_OURS):
            line["library"] = f"{record.name}.{record.funcName}"
        if record.exc_info and (error := record.exc_info[1]):
            line["traceback"] = _traceback(error)
        return json.dumps(line, default=str)


def _message(record: logging.LogRecord) -> str:
    """Libraries quote the messages and requests that they choke on, so their text is left out."""
    ours = record.name.startswith(_OURS)

    def shown(value: object) -> object:
        if isinstance(value, BaseException):
            return _account(value)
        return value if ours or isinstance(value, int | float) else _WITHHELD

    text = str(record.msg)
    values: Any = record.args
    if isinstance(values, dict):
        text %= {name: shown(value) for name, value in values.items()}
    elif values:
        text %= tuple(map(shown, values))
    return text if ours else text.strip().partition("\n")[0]


def _account(error: BaseException) -> str:
    """Only the infrastructure's own errors are quoted. Others may hold a command or a path."""
    if isinstance(error, AenvError):
        quotable = error.blame == "infrastructure" and type(error) not in _WRAPPERS
    else:
        quotable = isinstance(error, OSError | RedisError | OperationalError)
    return f"{type(error).__name__}: {error}" if quotable else type(error).__name__


def _traceback(error: BaseException, depth: int = 4) -> list[str]:
    """From the first cause to `error` itself."""
    causes = list(error.exceptions) if isinstance(error, BaseExceptionGroup) else []
    causes += filter(None, [error.__cause__ or error.__context__])
    frames = traceback.walk_tb(error.__traceback__)
    return [
        *(line for cause in causes[:depth] for line in _traceback(cause, depth - 1)),
        *(f"{at.f_code.co_filename}:{number} {at.f_code.co_name}" for at, number in frames),
        _account(error),
    ]
