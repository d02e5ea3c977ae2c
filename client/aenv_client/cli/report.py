"""aenv report"""

import os
from pathlib import Path
from typing import Annotated

import typer

from aenv_broker.errors import FileError, InvalidRequest
from aenv_client.cli import display
from aenv_client.cli.arguments import new_app
from aenv_client.report import Report
from aenv_client.rollouts.records import read_records

app = new_app()

_STDIN = 0


@app.command()
def report(
    results: Annotated[str, typer.Argument(help="A results file, or - for standard input.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="The page to write.")
    ] = Path("report.html"),
) -> None:
    """Write results as one HTML page: rewards, failures, a timeline and transcripts."""
    try:
        page = _read(results, out)
    except OSError as error:
        raise FileError(f"cannot read {results}: {error.strerror}") from None
    if left_out := page.without_details:
        page.notes.append(f"To limit the page's size, {left_out:,} episodes have no transcript.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w", encoding="utf-8") as file:
            file.writelines(page.html())
    except OSError as error:
        raise FileError(f"cannot write {out}: {error.strerror}") from None
    for note in page.notes:
        display.note(note)


def _read(results: str, out: Path) -> Report:
    is_piped = results == "-"
    name = "standard input" if is_piped else results
    page = Report("Results" if is_piped else Path(results).name)

    def note_torn(line: int) -> None:
        page.notes.append(f"Line {line}, the last, is cut short and left out.")

    with os.fdopen(_STDIN, "rb") if is_piped else Path(results).open("rb") as file:
        if out.exists() and os.path.samestat(os.fstat(file.fileno()), out.stat()):
            raise InvalidRequest(f"the page would replace the results in {out}")
        for record in read_records(file, name, note_torn):
            page.add(record)
    if not len(page):
        raise InvalidRequest(f"{name} has no {'whole result' if page.notes else 'results'}")
    return page
