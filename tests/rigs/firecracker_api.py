"""What each minor release of Firecracker takes and answers, by its API definition.

    python -m tests.rigs.firecracker_api CHECKOUT [DEFINITION...]

writes the table again, from the tags of a checkout of Firecracker. A release that the checkout
lacks can be given as a file: each release's archive has a `firecracker_spec-*.yaml`.
"""

import csv
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import yaml

from aenv_workers.vmm.firecracker.release import Version

TABLE = Path(__file__).with_suffix(".tsv")
BODY, REPLY = "body", "reply"

_DEFINITION = "src/firecracker/swagger/firecracker.yaml"
_OLDEST = Version(1, 12, 1)
_FEATURES_NOT_USED = re.compile(r"/(mmds|hotplug|pmem|logger|metrics|serial|entropy|vm/config)")
_TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}


class Fact(NamedTuple):
    method: str
    path: str
    field: str
    """As in body.rate_limiter.ops. It is empty for the request itself."""
    type: str = ""
    required: str = ""
    enum: str = ""
    minimum: str = ""
    maximum: str = ""


def read_table():
    """Each minor release's facts."""
    facts = defaultdict(list)
    for releases, *fact in list(csv.reader(TABLE.read_text().splitlines(), delimiter="\t"))[1:]:
        for release in releases.split():
            facts[release].append(Fact(*fact))
    return dict(facts)


def fields_of(facts, method, path):
    """By name. It is empty if the release has no such request."""
    return {
        fact.field: fact
        for fact in facts
        if fact.method == method and re.fullmatch(re.sub(r"{\w+}", r"\\w+", fact.path), path)
    }


def faults(fields, value, name=BODY):
    """Firecracker refuses a field that it does not know."""
    if not (fact := fields.get(name)):
        yield f"{name} is unknown"
    elif type(value) is not _TYPES[fact.type]:
        yield f"{name} is no {fact.type}"
    elif fact.enum and value not in fact.enum.split():
        yield f"{name} is not one of {fact.enum}"
    elif fact.type == "integer":
        if not int(fact.minimum or value) <= value <= int(fact.maximum or value):
            yield f"{name} is out of range"
    elif fact.type == "array":
        for item in value:
            yield from faults(fields, item, f"{name}[]")
    elif fact.type == "object":
        for key, item in value.items():
            yield from faults(fields, item, f"{name}.{key}")
        for other in fields.values():
            parent, _, key = other.field.rpartition(".")
            if other.required and parent == name and key not in value:
                yield f"{other.field} is missing"


def _facts_of(definition):
    def flatten(name, schema, *, is_required=False):
        if "$ref" in schema:
            schema = definition["definitions"][schema["$ref"].rpartition("/")[2]]
        enum = " ".join(map(str, schema.get("enum", ())))
        limits = (str(schema.get(limit, "")) for limit in ("minimum", "maximum"))
        yield name, schema.get("type", "object"), "yes" if is_required else "", enum, *limits
        if "items" in schema:
            yield from flatten(f"{name}[]", schema["items"])
        for key, inner in schema.get("properties", {}).items():
            yield from flatten(
                f"{name}.{key}", inner, is_required=key in schema.get("required", ())
            )

    for path, operations in definition["paths"].items():
        for method, operation in () if _FEATURES_NOT_USED.match(path) else operations.items():
            parts = [(BODY, parameter) for parameter in operation.get("parameters", ())]
            parts.append((REPLY, operation["responses"].get(200, {})))
            schemas = [(name, part["schema"]) for name, part in parts if "schema" in part]
            yield Fact(method.upper(), path, "")
            for name, schema in schemas:
                yield from (Fact(method.upper(), path, *row) for row in flatten(name, schema))


def _write_table(checkout, *files):
    def git(*arguments):
        return subprocess.check_output(["git", "-C", checkout, *arguments], text=True, timeout=60)

    tags = re.findall(r"^v\d+\.\d+\.\d+$", git("tag"), re.MULTILINE)
    texts = [git("show", f"{tag}:{_DEFINITION}") for tag in tags if Version.parse(tag) >= _OLDEST]
    definitions = map(yaml.safe_load, (*texts, *(Path(file).read_text() for file in files)))
    by_version = {Version.parse(each["info"]["version"]): each for each in definitions}
    facts_by_minor = {}
    for version, definition in sorted(by_version.items()):  # only what all its patches agree on
        facts = set(_facts_of(definition))
        facts_by_minor.setdefault(f"{version.major}.{version.minor}", facts).intersection_update(
            facts
        )
    with TABLE.open("w") as file:
        table = csv.writer(file, delimiter="\t", lineterminator="\n")
        table.writerow(("releases", *Fact._fields))
        for fact in sorted(set().union(*facts_by_minor.values())):
            releases = (minor for minor, facts in facts_by_minor.items() if fact in facts)
            table.writerow((" ".join(releases), *fact))


if __name__ == "__main__":
    _write_table(*sys.argv[1:])
