"""`aenv report`: results as one HTML page, which loads nothing.

The page holds the results as JSON, and `page.js` draws them. No text of a result is ever markup.
A short row for every episode is parsed when the page opens. The rest of each record is compressed
in blocks, and a block is unpacked when one of its episodes is shown.
"""

import json
import zlib
from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256
from importlib.resources import files

from aenv_broker.errors import InvalidRequest
from aenv_client.rollouts.records import EpisodeRecord

MAX_EPISODES = 1_000_000
MAX_DETAIL_BYTES = 48 << 20
"""Compressed. Failed episodes may take a third as much again."""
_BLOCK_BYTES = 256 << 10


class Report:
    def __init__(self, title: str) -> None:
        self.notes: list[str] = []
        """For the top of the page."""
        self.without_details = 0
        self._title = title
        self._rows: list[str] = []
        self._names: dict[str | None, int] = {None: 0}
        self._blocks: list[str] = []
        self._open_block: dict[int, str] = {}
        self._open_bytes = self._packed_bytes = 0

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, record: EpisodeRecord) -> None:
        if len(self) == MAX_EPISODES:
            raise InvalidRequest(f"a report takes at most {MAX_EPISODES:,} results; split them")
        error, start = record.error, record.started_at
        failure = f"{error.blame} {error.stage} {error.code}" if error else None
        names = (record.task, record.variant, failure)
        row = [
            *(self._names.setdefault(name, len(self._names)) for name in names),
            *(record.repeat, record.reward, len(record.retried)),
            *(start and round(start.timestamp(), 3), record.seconds, self._keep_details(record)),
        ]
        self._rows.append(_to_json(row))

    def html(self) -> Iterator[str]:
        self._close_block()
        page, style, script = (
            files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
            for kind in ("html", "css", "js")
        )
        policy = (
            f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; "
            "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
        )
        yield page.format(policy=policy, style=style)
        about = {"title": self._title, "notes": self.notes, "names": list(self._names)}
        yield _data("about", _to_json(about))
        yield _data("rows", f"[{','.join(self._rows)}]")
        for number, block in enumerate(self._blocks):
            yield _data(f"block-{number}", f'"{block}"')
        yield f"<script>{script}</script>\n"

    def _keep_details(self, record: EpisodeRecord) -> int | None:
        """The number of the block that will hold them, if there is room."""
        if self._packed_bytes >= MAX_DETAIL_BYTES * (4 / 3 if record.error else 1):
            self.without_details += 1
            return None
        fields = record.model_dump(exclude={"digest"}, exclude_defaults=True)
        for name in fields.keys() & {"metadata", "value"}:  # JavaScript would round long numbers
            fields[name] = json.dumps(fields[name], indent=2, ensure_ascii=False)
        block = len(self._blocks)
        text = self._open_block[len(self)] = _to_json(fields)
        self._open_bytes += len(text)
        if self._open_bytes >= _BLOCK_BYTES:
            self._close_block()
        return block

    def _close_block(self) -> None:
        members = ",".join(f'"{number}":{text}' for number, text in self._open_block.items())
        self._blocks.append(b64encode(zlib.compress(f"{{{members}}}".encode())).decode())
        self._packed_bytes += len(self._blocks[-1])
        self._open_block, self._open_bytes = {}, 0


def _to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=lambda moment: moment.isoformat())


def _data(name: str, json_text: str) -> str:
    inert = json_text.replace("<", r"\u003c")  # so that nothing in it can end the element
    return f'<script type="application/json" id="{name}">{inert}</script>\n'


def _source(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
