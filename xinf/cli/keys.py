"""`xinf keys`. It edits this machine's state file, so the first key needs no server and no key."""

import json
import os
import time
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from xinf import settings
from xinf.cli import logins, terminal

if TYPE_CHECKING:
    from xinf.api.keyring import Keyring
    from xinf.client import RESTfulClient

COUNTS = ("requests", "prompt_tokens", "completion_tokens")


class _LocalKeys:
    """The client's methods for keys, on a file. A server that uses it sees each change at once."""

    def __init__(self, keyring: "Keyring") -> None:
        self._keyring = keyring

    def create_key(self, name: str, role: str) -> dict[str, Any]:
        from pydantic import ValidationError

        from xinf.protocol.body import explain
        from xinf.protocol.keys import KeyRequest

        try:
            request = KeyRequest.model_validate({"name": name, "role": role})
        except ValidationError as error:
            raise explain(error.errors()[0]) from None
        return self._keyring.create(request).model_dump()

    def list_keys(self) -> list[dict[str, Any]]:
        return [key.model_dump() for key in self._keyring.describe_all()]

    def revoke_key(self, name: str) -> None:
        self._keyring.revoke(name)


def _location(command: Callable[..., None]) -> Callable[..., None]:
    """The flags that `_open` takes."""
    for option in (
        click.option("--local", is_flag=True, help="Use XINF_HOME even if XINF_ENDPOINT is set."),
        click.option("--api-key", "-ak", help="An admin key of it. Default: XINF_API_KEY."),
        click.option("--endpoint", "-e", metavar="URL", help="A server. Default: XINF_ENDPOINT."),
    ):
        command = option(command)
    return command


def _open(
    endpoint: str | None, api_key: str | None, local: bool
) -> tuple["RESTfulClient | _LocalKeys", str]:
    """The keys to work on, and where they are."""
    context = click.get_current_context()
    if local and endpoint:
        raise click.UsageError("Give --local or --endpoint, not both.")
    if not local and (endpoint or api_key or os.environ.get("XINF_ENDPOINT")):
        client = context.with_resource(logins.connect(endpoint, api_key))
        return client, client.base_url
    from xinf.api.keyring import Keyring

    path = settings.home() / "state.db"
    return _LocalKeys(context.with_resource(closing(Keyring(path)))), str(path)


@click.group()
def keys() -> None:
    """Make, list and revoke API keys.

    With an endpoint these commands ask that server. Otherwise they edit the keys in XINF_HOME,
    whether or not a server is using it.
    """


@keys.command()
@click.argument("name")
@click.option(
    "--role",
    type=click.Choice(["inference", "admin"]),
    default="inference",
    show_default=True,
    help="An inference key uses models. An admin key also manages them, and the keys.",
)
@_location
def create(name: str, role: str, **location: Any) -> None:
    """Make a key and print its secret. From the first key on, the server needs one."""
    store, where = _open(**location)
    terminal.write(store.create_key(name, role)["secret"] + "\n")
    terminal.note(f"Made the {role} key {name} in {where}. Its secret is not shown again.")


@keys.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@_location
def list_keys(as_json: bool, **location: Any) -> None:
    """List the keys, and what each has used."""
    store, where = _open(**location)
    found = store.list_keys()
    if as_json:
        terminal.write(json.dumps(found, indent=2) + "\n")
    elif found:
        header = ["NAME", "ROLE", "CREATED", "REVOKED", *map(str.upper, COUNTS)]
        terminal.write_table([header, *map(_row, found)])
    else:
        terminal.note(f"No keys in {where}. Make one with `xinf keys create NAME --role admin`.")


@keys.command()
@click.argument("name")
@_location
def revoke(name: str, **location: Any) -> None:
    """Refuse a key's requests from now on. Those under way finish."""
    store, where = _open(**location)
    store.revoke_key(name)
    terminal.note(f"Revoked {name} in {where}.")


def _row(key: dict[str, Any]) -> list[str]:
    times = (key["created"], key["revoked"])
    dates = [time.strftime("%Y-%m-%d", time.localtime(when)) if when else "-" for when in times]
    return [key["name"], key["role"], *dates, *(str(key[count]) for count in COUNTS)]
