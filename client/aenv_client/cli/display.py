"""What the command prints: results on stdout, and everything else on stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeVar

from aenv_broker.errors import AenvError, DeadlineExceeded
from aenv_broker.schema import Model
from aenv_broker.text import one_line, printable
from aenv_client.operation import Operation

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

T = TypeVar("T")
_Json = Model | Sequence[object] | dict[str, object]

_REFRESH_SECONDS = 0.3
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def note(text: str) -> None:
    print(f"aenv: {printable(text)}", file=sys.stderr)


def complain(error: AenvError) -> None:
    note(f"{error} [{error.code}]")


def print_json(value: _Json) -> None:
    print(json.dumps(value, indent=2, default=lambda model: model.model_dump(mode="json")))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """On a terminal a table; in a pipe tab-separated lines without the headings."""
    if sys.stdout.isatty():
        _console().print(_table(headings, rows))
    else:
        for row in rows:
            print(*map(_text, row), sep="\t")


def print_json_or_table(
    as_json: bool, value: _Json, headings: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    print_json(value) if as_json else print_table(headings, rows)


def show_live(headings: Sequence[str], tables: Iterable[Iterable[Sequence[object]]]) -> None:
    """Each table takes the place of the one before."""
    from rich.live import Live

    with Live(console=_console(), auto_refresh=False, screen=True) as live:
        for rows in tables:
            live.update(_table(headings, rows), refresh=True)


@contextmanager
def busy(text: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner on a terminal. Yields a function that changes its text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(text)) as status:
        yield lambda new_text: status.update(Text(one_line(new_text)))


def follow(operation: Operation[T], doing: str) -> T:
    """Wait for the result, showing progress if that takes a while."""
    with suppress(DeadlineExceeded):
        operation.get(_REFRESH_SECONDS)
    if not operation.ready():
        with busy(doing) as say:
            while not operation.ready():
                say(f"{doing}: {operation.progress}" if operation.progress else doing)
                with suppress(DeadlineExceeded):
                    operation.get(_REFRESH_SECONDS)
    return operation.get()


def for_each(names: Iterable[str], act: Callable[[str], object]) -> None:
    """A failure for one name does not keep the others from being tried."""
    failed = False
    for name in names:
        try:
            act(name)
        except AenvError as error:
            complain(error)
            failed = True
    if failed:
        sys.exit(1)


def distance(moment: datetime | None) -> str | None:
    """How long ago, or how long from now, in its largest unit."""
    if moment is None:
        return None
    seconds = abs((datetime.now(UTC) - moment).total_seconds())
    unit, size = next((u, s) for u, s in _UNITS if seconds >= 2 * s or u == "s")
    return f"{seconds / size:.0f}{unit}"


def _text(cell: object) -> str:
    return one_line("-" if cell is None else str(cell))


def _console() -> "Console":
    from rich.console import Console  # here, so that scripts do not wait for the import

    return Console(markup=False, highlight=False, emoji=False)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    from rich.table import Column, Table

    # An id must stay whole, to be copied.
    columns = (Column(name, no_wrap=name == "ID", overflow="fold") for name in headings)
    table = Table(*columns, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table
