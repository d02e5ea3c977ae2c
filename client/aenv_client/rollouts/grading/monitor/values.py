"""Plain values as JSON. Unlike a pickle's, no message can make its reader run or alter code.

Each call has a table of the mutable containers in it, so that both sides agree on which are the
same, and so that what a function did to its arguments can be done to the caller's.
"""

import datetime
from collections import Counter, OrderedDict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ERROR_SLOTS = ("errno", "strerror", "filename", "name", "msg")
"""What the built-in exceptions keep outside their `__dict__`."""

# A subclass crosses as the first of these that it is, and so leaves its methods behind.
_MUTABLE: "tuple[Any, ...]" = (list, Counter, OrderedDict, dict, set, deque, bytearray)
_FIXED: "dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]]" = {
    int: (lambda value: [hex(value)], lambda digits: int(digits, 16)),
    float: (lambda value: [float.hex(value)], float.fromhex),
    str: (lambda value: [str.__str__(value)], str),
    bytes: (lambda value: [bytes.hex(value)], bytes.fromhex),
    complex: (lambda value: [value.real, value.imag], complex),
    tuple: (list, lambda *items: items),
    frozenset: (list, lambda *items: frozenset(items)),
    range: (lambda value: [value.start, value.stop, value.step], range),
    slice: (lambda value: [value.start, value.stop, value.step], slice),
    Decimal: (lambda value: [Decimal.__str__(value)], Decimal),
    Fraction: (lambda value: [value.numerator, value.denominator], Fraction),
    datetime.datetime: (
        lambda value: [value.date(), value.timetz()],
        datetime.datetime.combine,
    ),
    datetime.date: (lambda value: [value.toordinal()], datetime.date.fromordinal),
    datetime.time: (
        lambda value: [value.hour, value.minute, value.second, value.microsecond, value.tzinfo],
        datetime.time,
    ),
    datetime.timedelta: (
        lambda value: [value.days, value.seconds, value.microseconds],
        datetime.timedelta,
    ),
    datetime.timezone: (lambda value: [value.utcoffset(None)], datetime.timezone),
}
_BY_NAME: "dict[str, Any]" = {kind.__name__: kind for kind in (*_MUTABLE, *_FIXED)}


class Table:
    """`refer` names a value that is not plain, and `resolve` turns such a name back."""

    def __init__(
        self, refer: "Callable[[Any], object]", resolve: "Callable[[Any], object]"
    ) -> None:
        self._refer = refer
        self._resolve = resolve
        self._containers: list[Any] = []
        self._places: dict[int, int] = {}

    def pack(self, value: object) -> "list[Any]":
        top, contents = self._encode(value), []
        for container in self._containers:  # which grows meanwhile
            kind = next(kind for kind in _MUTABLE if isinstance(container, kind))
            items = _flat(container.items()) if isinstance(container, dict) else container
            contents.append([kind.__name__, list(map(self._encode, items))])
        return [top, contents]

    def unpack(self, message: "list[Any]") -> "Any":
        top, contents = message
        for name, _ in contents[len(self._containers) :]:
            self._place(_MUTABLE[_MUTABLE.index(_BY_NAME[name])]())
        for place, (_, items) in enumerate(contents):
            _refill(self._containers[place], list(map(self._decode, items)))
        return self._decode(top)

    def _encode(self, value: "Any") -> object:
        kind = type(value)
        if value is None or kind in (bool, str, float) or (kind is int and abs(value) < 1 << 63):
            return value
        if issubclass(kind, _MUTABLE):
            return ["at", self._place(value)]
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return ["named", *map(self._encode, (kind.__name__, kind._fields, *value))]
        for base, (split, _) in _FIXED.items():
            if issubclass(kind, base):
                return [base.__name__, *map(self._encode, split(value))]
        if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
            return self._encode(value.item())
        return ["other", self._refer(value)]

    def _decode(self, encoded: "Any") -> "Any":
        if not isinstance(encoded, list):
            return encoded
        name, *parts = encoded
        if name == "at":
            return self._containers[parts[0]]
        if name == "other":
            return self._resolve(parts[0])
        if name == "named":
            title, fields, *items = map(self._decode, parts)
            return namedtuple(title, fields, rename=True)(*items)
        return _FIXED[_BY_NAME[name]][1](*map(self._decode, parts))

    def _place(self, container: object) -> int:
        if id(container) not in self._places:
            self._places[id(container)] = len(self._containers)
            self._containers.append(container)
        return self._places[id(container)]


def _flat(pairs: "Any") -> "list[object]":
    return [each for pair in pairs for each in pair]


def _refill(container: "Any", items: "list[Any]") -> None:
    """What is unchanged is left alone, as a test may be iterating over it."""
    is_mapping = isinstance(container, dict)
    if _is_same(_flat(container.items()) if is_mapping else list(container), items):
        return
    container.clear()
    if is_mapping:
        for place in range(0, len(items), 2):
            container[items[place]] = items[place + 1]
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _is_same(old: "list[Any]", new: "list[Any]") -> bool:
    def same(one: object, other: object) -> bool:
        is_alike = isinstance(one, type(other)) and not isinstance(one, _MUTABLE)
        return one is other or (is_alike and one == other)

    return len(old) == len(new) and all(map(same, old, new))
