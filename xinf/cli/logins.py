"""`xinf login` and `xinf logout`, and the keys that they keep: one private file for each server."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from xinf import settings
from xinf.cli import terminal
from xinf.errors import XinfError

if TYPE_CHECKING:
    from xinf.client import RESTfulClient

FORMAT_VERSION = 1

_endpoint = click.option(
    "--endpoint",
    "-e",
    metavar="URL",
    help="The server. Default: XINF_ENDPOINT, or http://127.0.0.1:9997.",
)


@click.command()
@click.option("--username", required=True, metavar="NAME", help="An API key's name.")
@click.option("--password", metavar="SECRET", help="Its secret. Default: ask, without showing it.")
@_endpoint
def login(username: str, password: str | None, endpoint: str | None) -> None:
    """Keep an API key for later commands to one server."""
    from xinf.client import RESTfulClient

    with RESTfulClient(endpoint) as client:
        client.login(username, _ask_for_secret() if password is None else password)
    if client.api_key is None:
        terminal.note(f"{client.base_url} needs no key, so none was kept.")
        return
    _keep(client.base_url, client.api_key)
    terminal.note(f"Logged in to {client.base_url} as {username}.")
    if settings.api_key() not in (None, client.api_key):
        terminal.note("XINF_API_KEY holds another key, which commands send until you unset it.")


@click.command()
@_endpoint
def logout(endpoint: str | None) -> None:
    """Forget the key that `xinf login` kept. It stays valid on the server."""
    from xinf.client.endpoint import Endpoint

    url = Endpoint.parse(endpoint).url
    try:
        _file_for(url).unlink()
    except FileNotFoundError:
        terminal.note(f"No key was kept for {url}.")
    except OSError as error:
        raise XinfError(f"Cannot remove {error.filename}: {error.strerror}.") from error
    else:
        terminal.note(f"Logged out of {url}.")


def connect(endpoint: str | None, api_key: str | None) -> "RESTfulClient":
    """A client with the key from the flag, or else XINF_API_KEY, or else a login."""
    from xinf.client import RESTfulClient
    from xinf.client.endpoint import Endpoint

    url = Endpoint.parse(endpoint).url
    return RESTfulClient(url, api_key or settings.api_key() or _kept_key(url))


def _ask_for_secret() -> str:
    import getpass
    import sys

    if sys.stdin and sys.stdin.isatty():
        return getpass.getpass("Secret: ")
    return sys.stdin.buffer.readline().decode(errors="replace").strip() if sys.stdin else ""


def _keep(url: str, key: str) -> None:
    import tempfile

    path = _file_for(url)
    try:
        settings.home().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)  # mode 0600 from its first byte
        try:
            with os.fdopen(descriptor, "w") as file:
                json.dump({"version": FORMAT_VERSION, "endpoint": url, "key": key}, file)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise XinfError(f"Cannot keep the key in {path.parent}: {error.strerror}.") from error


def _kept_key(url: str) -> str | None:
    path = _file_for(url)
    try:
        match json.loads(path.read_bytes()):
            case {"version": version} if version != FORMAT_VERSION:
                problem = f"it has format {version!r:.20}, and this xinf reads {FORMAT_VERSION}"
            case {"version": _, "key": str(key)}:
                return key
            case _:
                problem = "it is damaged"
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        problem = str(error.strerror)
    except ValueError:
        problem = "it is damaged"
    raise XinfError(f"Cannot read the login in {path}: {problem}. Run `xinf login` again.")


def _file_for(url: str) -> Path:
    import hashlib

    name = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:32]
    return settings.home() / "logins" / f"{name}.json"
