"""Print the public interface of whichever aenv is on the path, as JSON.

For each part of it, `offered` lists what a caller may rely on, and `demanded` lists, for each
call or command, the arguments that a caller must give.
"""

import inspect
import json
import re
from collections import defaultdict
from enum import Enum
from importlib import import_module
from importlib.util import find_spec

import typer
from pydantic import BaseModel

import aenv_client
from aenv_broker.settings import Settings
from aenv_client import cli, errors
from aenv_gateway.app import ROUTERS

PROTOCOLS = re.compile(r"__(a?enter|a?exit|a?iter|a?next|await|call|len|getitem|contains)__")

offered, demanded = defaultdict(set), defaultdict(dict)


def note_call(name, call):
    demanded["client"][name] = required = []
    for place, each in enumerate(inspect.signature(call).parameters.values()):
        if each.name in ("self", "cls"):
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            offered["client"].add(f"{name}({each.kind.description})")
            continue
        if each.kind != each.POSITIONAL_ONLY:
            offered["client"].add(f"{name}({each.name}=)")
        if each.kind != each.KEYWORD_ONLY:
            offered["client"].add(f"{name}({each.name} at {place})")
        if each.default is each.empty:
            required.append(each.name)


def members_of(kind):
    """With its fields, and the attributes that its methods set."""
    for base in kind.__mro__:
        if base.__module__.startswith("aenv_"):
            yield from vars(base)
            yield from inspect.get_annotations(base)
            yield from re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(base))


def note_class(name, kind):
    for member in set(members_of(kind)):
        if not member.startswith(("_", "model_")):
            offered["client"].add(f"{name}.{member}")
            if inspect.isroutine(found := getattr(kind, member, None)) and callable(found):
                note_call(f"{name}.{member}", found)
        elif PROTOCOLS.fullmatch(member):
            offered["client"].add(f"{name}.{member}")
    if issubclass(kind, Enum):
        offered["client"].update(f"{name}({each.value!r})" for each in kind)
    elif issubclass(kind, errors.AenvError):
        offered["client"].update(f"{name} is a {base.__name__}" for base in kind.__mro__)
        traits = ("code", "blame", "retryable")
        offered["client"].update(f"{name}.{each} == {getattr(kind, each)!r}" for each in traits)
    elif name in ("Egress", "Grader", "Resources", "SandboxSpec"):  # callers make only these
        note_call(name, kind)


def note_client():
    for module in (aenv_client, errors):
        public = [name for name in vars(module) if not name.startswith("_")]
        for name in getattr(module, "__all__", public):
            offered["client"].add(f"{module.__name__}.{name}")
            if inspect.isclass(found := getattr(module, name)):
                note_class(name, found)


def note_command(name, command):
    offered["command"].add(name)
    demanded["command"][name] = [each.opts[0] for each in command.params if each.required]
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    offered["command"].update(f"{name} argument {place}" for place in range(len(arguments)))
    for each in command.params:
        if each not in arguments:
            flags, value = each.opts + each.secondary_opts, "" if each.is_flag else " VALUE"
            offered["command"].update(f"{name} {flag}{value}" for flag in flags)
    for word, inner in getattr(command, "commands", {}).items():
        note_command(f"{name} {word}", inner)


def note_routes():
    for route in (route for router in ROUTERS for route in router.routes):
        path = re.sub(r"\{[^}]*\}", "{}", route.path)
        offered["gateway"].update(f"{method} {path}" for method in route.methods)
    package = next(filter(find_spec, ("aenv_gateway.sandbox_api", "aenv_gateway.envd")))
    for path, methods in import_module(f"{package}.app")._ROUTES.items():
        offered["gateway"].update(f"{method} {path} of a sandbox" for method in methods)


def note_settings(section, prefix=""):
    for name, field in section.model_fields.items():
        offered["settings"].add(prefix + name)
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            note_settings(field.annotation, f"{prefix}{name}.")


note_client()
note_command("aenv", typer.main.get_command(cli._app_for("")))
note_routes()
note_settings(Settings)
print(json.dumps({"offered": offered, "demanded": demanded}, default=sorted))
