"""Whom a service runs as. Its runtime takes only numbers."""

from typing import NamedTuple


class Identity(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: str


def identity_of(spec: str, passwd: str, group: str) -> Identity | None:
    """`spec` is USER or USER:GROUP, each a name or a number. A number needs no entry."""
    user, _, primary = spec.partition(":")
    users, groups = _entries(passwd, 6), _entries(group, 4)
    unlisted = ["", "", "0" if user == "root" else user, "0", "", "/"]
    name, _, uid, gid, _, home, *_ = next((e for e in users if user in (e[0], e[2])), unlisted)
    if primary:
        gid = next((entry[2] for entry in groups if entry[0] == primary), primary)
    if not (_is_id(uid) and _is_id(gid)):
        return None
    others = [int(e[2]) for e in groups if name and not primary and name in e[3].split(",")]
    return Identity(int(uid), int(gid), sorted({int(gid), *others}), home)


def _entries(text: str, fields: int) -> list[list[str]]:
    entries = (line.split(":") for line in text.splitlines())
    return [entry for entry in entries if len(entry) >= fields and _is_id(entry[2])]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10 and int(text) < 1 << 32
