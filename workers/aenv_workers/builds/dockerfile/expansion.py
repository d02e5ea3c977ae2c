"""Variables, quotes and escapes in an instruction's arguments, as Docker reads them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from aenv_broker.errors import InvalidRequest
from aenv_workers.builds.wildcards import text_expression

_MAX_SUBSTITUTED_CHARACTERS = 16 << 20  # `ENV a=$a$a` doubles with each line
_MAX_MATCHED_CHARACTERS = 4096
_MAX_DEPTH = 32

_NAME = re.compile(r"\d+|[@*#?$!-]|\w+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?")


class Expander:
    """One for a build, because it limits how much text that build's variables may make."""

    def __init__(self, escape: str) -> None:
        self.escape = escape
        self._substituted = 0

    def word(self, text: str, variables: Mapping[str, str]) -> str:
        return _Reader(text, variables, self.escape, self._count, quotes=True).read()

    def heredoc(self, text: str, variables: Mapping[str, str]) -> str:
        return _Reader(text, variables, "\\", self._count, quotes=False).read()

    def _count(self, characters: int) -> None:
        self._substituted += characters
        if self._substituted > _MAX_SUBSTITUTED_CHARACTERS:
            limit = _MAX_SUBSTITUTED_CHARACTERS >> 20
            raise InvalidRequest(f"the variables expand to more than {limit} MiB in all")


@dataclass
class _Reader:
    text: str
    variables: Mapping[str, str]
    escape: str
    count: Callable[[int], None]
    quotes: bool
    _at: int = 0
    _depth: int = 0

    def read(self, until: str = "", *, as_pattern: bool = False) -> str:
        """Stops before any character of `until`. A pattern keeps its escapes."""
        parts = []
        while (character := self._peek()) and character not in until:
            self._at += 1
            if character == "$":
                parts.append(self._substitution())
            elif character == self.escape:
                parts.append(("\\" if as_pattern else "") + self._take())
            elif character in "'\"" and self.quotes:
                parts.append(self._quoted(character))
            else:
                parts.append(character)
        return "".join(parts)

    def _quoted(self, quote: str) -> str:
        parts = []
        while (character := self._take()) != quote:
            if not character:
                raise InvalidRequest(f"a {quote} is not closed")
            if quote == '"' and character == "$":
                character = self._substitution()
            elif quote == '"' and character == self.escape:
                character = self._take() if self._peek() in ('"', "$", character) else character
            parts.append(character)
        return "".join(parts)

    def _substitution(self) -> str:
        if self._skip("{"):
            if (depth := self._depth) == _MAX_DEPTH:
                raise InvalidRequest(f"${{...}} is nested more than {_MAX_DEPTH} deep")
            self._depth = depth + 1
            value, self._depth = self._braced(), depth
        else:
            name = self._match(_NAME)
            value = self.variables.get(name, "") if name else "$"
        self.count(len(value))
        return value

    def _braced(self) -> str:
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        word = replacement = ""
        if operator:
            word = self.read("/}" if "/" in operator else "}", as_pattern=operator[0] in "#%/")
            replacement = self.read("}") if self._skip("/") else ""
        if not self._peek():
            raise InvalidRequest(f"${{{name} is not closed by a }}")
        if not name or not self._skip("}"):
            raise InvalidRequest(f"${{{name}{self._peek()}... is not a substitution of Docker's")

        value = self.variables.get(name, "")
        is_set = bool(value) if operator.startswith(":") else name in self.variables
        match operator.removeprefix(":"):
            case "-":
                return value if is_set else word
            case "+":
                return word if is_set else ""
            case "?" if not is_set:
                raise InvalidRequest(f"{name}: {word or 'it must have a value'}")
            case "" | "?":
                return value
        return self._edit(value, operator, word, replacement)

    def _edit(self, value: str, operator: str, pattern: str, replacement: str) -> str:
        if len(value) > _MAX_MATCHED_CHARACTERS:
            raise InvalidRequest(
                f"{operator} works on {_MAX_MATCHED_CHARACTERS} characters at most"
            )
        if "/" in operator:

            def replace(found: re.Match[str]) -> str:
                self.count(len(replacement))
                return replacement if found[0] else ""

            expression = text_expression(pattern, longest=True)
            return expression.sub(replace, value, count=0 if operator == "//" else 1)
        direction = -1 if "%" in operator else 1
        expression = text_expression(pattern, longest=len(operator) == 2, backwards=direction < 0)
        found = expression.match(value[::direction])
        return value[::direction][found.end() if found else 0 :][::direction]

    def _peek(self) -> str:
        return self.text[self._at : self._at + 1]

    def _take(self) -> str:
        character = self._peek()
        self._at += len(character)
        return character

    def _skip(self, character: str) -> bool:
        return self._peek() == character and bool(self._take())

    def _match(self, expression: re.Pattern[str]) -> str:
        if not (found := expression.match(self.text, self._at)):
            return ""
        self._at = found.end()
        return found[0]
