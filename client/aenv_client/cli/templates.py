"""aenv pull, aenv build, and aenv template ..."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from aenv_broker.errors import InvalidRequest
from aenv_client.cli import display
from aenv_client.cli.arguments import Cpu, Disk, Json, Memory, new_app
from aenv_client.fleet import Fleet

pull_and_build = new_app()
app = new_app("List, name and delete templates, pulled images among them.")
_PANEL = "Templates"


@pull_and_build.command(rich_help_panel=_PANEL)
def pull(
    reference: Annotated[
        str, typer.Argument(metavar="REF", help="An image, oci:DIR or docker-archive:FILE.")
    ],
    name: Annotated[str | None, typer.Option(metavar="NAME[:TAG]", help="Name it too.")] = None,
    as_json: Json = False,
) -> None:
    """Make a template of an image, and print its name."""
    with Fleet.connect() as fleet:
        template = display.follow(fleet.pull(reference, name=name), "pulling")
    display.print_json(template.info) if as_json else print(template.name)


@pull_and_build.command(rich_help_panel=_PANEL)
def build(
    name: Annotated[str, typer.Option("--name", "-t", metavar="NAME[:TAG]")],
    context: Annotated[
        Path | None, typer.Argument(help="What COPY sees; by default the Dockerfile's folder.")
    ] = None,
    files: Annotated[
        list[Path] | None, typer.Option("--file", "-f", help="The Dockerfile, or Compose files.")
    ] = None,
    service: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where commands run unless they say.")
    ] = None,
    build_arg: Annotated[list[str] | None, typer.Option(metavar="NAME[=VALUE]")] = None,
    target: Annotated[str | None, typer.Option(help="The stage to stop at.")] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run every step.")] = False,
    start: Annotated[
        str | None, typer.Option(metavar="CMD", help="Already running in each sandbox.")
    ] = None,
    ready: Annotated[
        str | None, typer.Option(metavar="CMD", help="Succeeds once that has started.")
    ] = None,
    ready_timeout: Annotated[float, typer.Option(metavar="S")] = 120,
    cpu: Cpu = None,
    memory: Memory = None,
    disk: Disk = None,
    timeout: Annotated[float, typer.Option(metavar="S", help="For the whole build.")] = 3600,
    as_json: Json = False,
) -> None:
    """Make a template of a Dockerfile or a Compose file, and print its name.

    The log goes to stderr.
    """
    terms: dict[str, Any] = {"vcpu": cpu, "memory_mb": memory, "disk_mb": disk, "timeout": timeout}
    terms |= {"name": name, "cache": not no_cache, "ready_timeout": ready_timeout}
    file, *others = files or [(context or Path()) / "Dockerfile"]
    is_compose = file.suffix.lower() in (".yaml", ".yml")
    if is_compose and (build_arg or target or start or ready):
        raise InvalidRequest("--build-arg, --target, --start and --ready are for a Dockerfile")
    if not is_compose and (others or service):
        raise InvalidRequest("--service and a second --file are for Compose files, named *.yaml")
    with Fleet.connect() as fleet:
        if is_compose:
            building = fleet.build_compose(
                [file, *others], service=service, folder=context, on_log=_show_log, **terms
            )
        else:
            building = fleet.build(
                context or file.parent,
                dockerfile=file,
                args=_parse_arguments(build_arg or []),
                target=target,
                start=start,
                ready=ready,
                on_log=_show_log,
                **terms,
            )
        template = building.get()
    display.print_json(template.info) if as_json else print(template.name)


@app.command("list")
def list_templates(as_json: Json = False) -> None:
    """List the templates."""
    with Fleet.connect() as fleet:
        infos = [template.info for template in fleet.templates().get()]
    rows = ((i.name, i.id, i.source, display.distance(i.created_at), i.disk_mb) for i in infos)
    display.print_json_or_table(as_json, infos, ("NAME", "ID", "SOURCE", "AGE", "DISK MIB"), rows)


@app.command()
def tag(template: str, name: Annotated[str, typer.Argument(metavar="NAME[:TAG]")]) -> None:
    """Give a template another name."""
    with Fleet.connect() as fleet:
        print(fleet.template(template).get().tag(name).get().name)


@app.command()
def rm(templates: list[str]) -> None:
    """Delete names. `aenv store gc` then frees the space."""
    with Fleet.connect() as fleet:
        display.for_each(templates, lambda name: fleet.delete_template(name).get())


def _parse_arguments(given: list[str]) -> dict[str, str]:
    """As with Docker, a name alone takes its value from the environment, if it is set there."""
    pairs = (text.partition("=") for text in given)
    return {
        name: value if equals else os.environ[name]
        for name, equals, value in pairs
        if equals or name in os.environ
    }


def _show_log(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
