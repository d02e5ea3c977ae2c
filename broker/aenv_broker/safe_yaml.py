"""Reading YAML within limits, so that no document is slow to read or large once it is."""

from typing import Any

import yaml

MAX_DEPTH = 32
MAX_SCALAR_CHARACTERS = 2048
MAX_EXPANDED_CHARACTERS = 64 << 10


class OverLimit(yaml.MarkedYAMLError):
    """Its `problem` names the limit, and quotes nothing of the document."""


def load(source: Any) -> object:
    """Every fault of the document is a `YAMLError`."""
    try:
        return yaml.load(source, _Loader)
    # What PyYAML lets out for a bad date, or for a value that does not fit its tag.
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        raise yaml.YAMLError("a value is not the date, number or type that it claims") from error


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth = self._characters = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event, before = self.peek_event(), self._characters  # type: ignore[no-untyped-call]

        def require(within: bool, limit: str) -> None:
            if not within:
                raise OverLimit(None, None, limit, event.start_mark)

        self._depth += 1
        require(self._depth <= MAX_DEPTH, f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            require(node in self._sizes, "an alias is inside what it stands for")
            self._characters += self._sizes[node]
        else:
            length = len(event.value) if isinstance(event, yaml.ScalarEvent) else 0
            most = MAX_SCALAR_CHARACTERS
            require(length <= most, f"a value has more than {most} characters")
            self._characters += length + 1
            self._sizes[node] = self._characters - before
        require(
            self._characters <= MAX_EXPANDED_CHARACTERS,
            f"with its aliases expanded, it has more than {MAX_EXPANDED_CHARACTERS} characters",
        )
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a repeated key, whose first value would otherwise be silently lost."""
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)
