"""aenv gateway, env and key."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer

from aenv_broker.connection import connect
from aenv_broker.errors import AenvError, SetupError
from aenv_broker.home import Home
from aenv_broker.keys import FIRST_KEY_NAME, KeyRecords, key_id, new_key
from aenv_broker.models import E2B_BASE_TEMPLATE
from aenv_broker.settings import load_settings
from aenv_client import _stack
from aenv_client.cli import display
from aenv_client.cli.arguments import Config, Json, new_app
from aenv_client.fleet import Fleet, find_redis_url
from aenv_tasks.fields import with_tag

T = TypeVar("T")

app = new_app()
keys = new_app("The keys that open the gateway.")
app.add_typer(keys, name="key")
_PANEL = "The stack"


@app.command(rich_help_panel=_PANEL)
def gateway(
    port: Annotated[int | None, typer.Option(help="By default gateway.port, or 8000.")] = None,
    listen: Annotated[str | None, typer.Option(metavar="ADDRESS", help="To listen on.")] = None,
    config: Config = None,
) -> None:
    """Run one HTTP gateway, for a fleet that is running already."""
    home = Home.from_environment()
    settings = load_settings(config).changed("gateway", port=port, listen=listen)
    settings = settings.model_copy(update={"redis_url": settings.redis_url or find_redis_url()})
    if not settings.gateway.api_key:
        display.note(f"its first key is kept in {home.key_file}")
    _stack.become("gateway", home, settings)


@app.command(rich_help_panel=_PANEL)
def env(config: Config = None, as_json: Json = False) -> None:
    """Print the variables that point the E2B SDKs here: eval "$(aenv env)"."""
    home = Home.from_environment()
    if (stack := home.running_stack()) and stack.api_url and not config:
        url, key = stack.api_url, stack.api_key or home.first_key()
        if stack.base_template == E2B_BASE_TEMPLATE:
            _make_default_template(stack.redis_url)
    else:  # for one that `aenv gateway` runs
        own = load_settings(config).gateway
        url = (own.public_url or own.url()).removesuffix("/")
        key = own.api_key or home.first_key()
    if not key:
        raise SetupError(f"no gateway has run in {home.path}: start one with `aenv up`")
    variables = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": key}
    if as_json:
        return display.print_json(dict(variables))
    return print(
        "\n".join(f"export {name}={shlex.quote(text)}" for name, text in variables.items())
    )


def _make_default_template(redis_url: str) -> None:
    """It takes longer than an SDK would wait for its first sandbox."""
    try:
        with Fleet.connect(redis_url) as fleet:
            if all(each.name != with_tag(E2B_BASE_TEMPLATE) for each in fleet.templates().get()):
                display.note(f"making {E2B_BASE_TEMPLATE}, once for the fleet: it takes minutes")
                display.follow(fleet.pull(E2B_BASE_TEMPLATE), "making")
    except AenvError as error:  # the variables are of use all the same
        display.complain(error)


@keys.command()
def create(
    name: Annotated[str, typer.Argument(help="Who or what it is for.")] = "", as_json: Json = False
) -> None:
    """Make a key and print it. It cannot be shown again."""
    key = new_key()
    _with_records(lambda records: records.add(key, name))
    display.print_json({"id": key_id(key), "name": name, "key": key}) if as_json else print(key)


@keys.command("list")
def list_keys(as_json: Json = False) -> None:
    """List the keys that work, apart from a configured gateway.api_key."""
    infos = _with_records(KeyRecords.all)
    shown = [info.model_dump(mode="json", include={"id", "name", "created_at"}) for info in infos]
    rows = ((info.id, info.name, display.distance(info.created_at)) for info in infos)
    display.print_json_or_table(as_json, shown, ("ID", "NAME", "AGE"), rows)


@keys.command()
def revoke(key: Annotated[str, typer.Argument(metavar="ID", help="Its id, or the key.")]) -> None:
    """Make every gateway refuse a key from now on."""
    home, id_ = Home.from_environment(), key if key.startswith("key-") else key_id(key)
    is_first = (first := home.first_key()) is not None and key_id(first) == id_

    async def withdraw(records: KeyRecords) -> None:
        if first and is_first:
            await records.add(first, FIRST_KEY_NAME)  # Redis may have lost it
        await records.revoke(id_)
        if is_first:  # or a loss of Redis's data would bring it back
            home.key_file.unlink()
            await records.add(home.ensure_first_key(), FIRST_KEY_NAME)
            display.note("that was the first key; `aenv env` prints the one that replaces it")

    _with_records(withdraw)


def _with_records(use: Callable[[KeyRecords], Awaitable[T]]) -> T:
    async def run() -> T:
        async with connect(find_redis_url()) as redis:
            return await use(KeyRecords(redis))

    return asyncio.run(run())
