"""`xinf chat`, `xinf generate` and `xinf run`."""

import base64
import mimetypes
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from xinf.cli import files, launch_flags, options
from xinf.cli.conversation import Chat, Completion, converse
from xinf.errors import InvalidRequestError

if TYPE_CHECKING:
    from xinf.client import RESTfulClient


def _data_urls(_: click.Context, __: click.Parameter, images: Sequence[BinaryIO]) -> list[str]:
    """The server tells an image's format from its bytes, whatever its name suggests."""
    urls = []
    for image in images:
        guess = mimetypes.guess_type(image.name)[0] or ""
        media_type = guess if guess.startswith("image/") else "image/png"
        urls.append(
            f"data:{media_type};base64,{base64.b64encode(files.read_bytes(image)).decode()}"
        )
    return urls


_images = click.option(
    "--image",
    "images",
    type=click.File("rb"),
    metavar="PATH",
    multiple=True,
    callback=_data_urls,
    help="An image to send with the first prompt. May be repeated.",
)


@click.command()
@click.argument("arguments", nargs=-1, metavar="UID [PROMPT]")
@options.model_uid
@options.system
@_images
@options.sampling
@options.thinking
@options.stream
@options.client
def chat(
    client: "RESTfulClient",
    arguments: tuple[str, ...],
    model_uid: str | None,
    system: str | None,
    images: list[str],
    enable_thinking: bool | None,
    **config: Any,
) -> None:
    """Chat with a running model.

    Without PROMPT it reads one from a pipe, or starts a conversation on a terminal. A model's
    reasoning goes to stderr, so that stdout holds only the answer.
    """
    model_uid, words = options.subject(model_uid, arguments, "UID")
    prompt = _prompt(words)
    converse(
        Chat(_language_model(client, model_uid), config, system, enable_thinking, images), prompt
    )


@click.command()
@click.argument("arguments", nargs=-1, metavar="UID [PROMPT]")
@options.model_uid
@options.sampling
@options.stream
@options.client
def generate(
    client: "RESTfulClient", arguments: tuple[str, ...], model_uid: str | None, **config: Any
) -> None:
    """Continue a text with a running model.

    Without PROMPT it reads one from a pipe, or asks for one after another on a terminal.
    """
    model_uid, words = options.subject(model_uid, arguments, "UID")
    prompt = _prompt(words)
    converse(Completion(_language_model(client, model_uid), config), prompt)


@click.command(cls=launch_flags.OpenEnded)
@click.argument("arguments", nargs=-1, metavar="MODEL [PROMPT] [--ENGINE-OPTION VALUE]...")
@options.system
@_images
@options.sampling
@click.option(
    "--keep-serving",
    "port",
    type=options.PORT,
    metavar="PORT",
    help="Serve the model on this port, and after the reply go on until Ctrl-C.",
)
@launch_flags.model
def run(
    arguments: tuple[str, ...],
    system: str | None,
    images: list[str],
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    port: int | None,
    **flags: Any,
) -> None:
    """Talk to a model, with no server running.

    It starts a private server, launches MODEL, and ends both when it is done. A chat model
    answers PROMPT and a base model continues it. Without PROMPT it reads one from a pipe, or
    starts a conversation on a terminal.
    """
    from xinf.cli import launching
    from xinf.cli.private_server import PrivateServer

    fields, words = launch_flags.read(arguments, flags)
    prompt = _prompt(words)
    config = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "stream": True}
    with PrivateServer(port) as server:
        uid = launching.launch(server.client, fields)
        model = _language_model(server.client, uid)
        as_chat = hasattr(model, "chat") or system is not None or images
        speaker = Chat(model, config, system, images=images) if as_chat else None
        converse(speaker or Completion(model, config), prompt)
        if port is not None:
            url = server.client.base_url
            server.serve_until_interrupted(f'\nServing "{uid}" at {url}/v1. Ctrl-C stops it.')


def _language_model(client: "RESTfulClient", uid: str) -> Any:
    if hasattr(model := client.get_model(uid), "generate"):
        return model
    from xinf.model.kinds import KINDS

    kind = KINDS[client.describe_model(uid)["model_type"]]
    raise InvalidRequestError(
        f"{uid} is {kind.noun}, so it cannot chat or continue a text. Call it at {kind.routes}."
    )


def _prompt(words: Sequence[str]) -> str | None:
    """The argument, or else all that is piped in. `None` when there is a person to ask."""
    if options.at_most(1, words):
        prompt = words[0]
    elif sys.stdin and sys.stdin.isatty():
        return None
    else:
        prompt = sys.stdin.buffer.read().decode(errors="replace").rstrip("\n") if sys.stdin else ""
    if not prompt:
        raise InvalidRequestError("The prompt is empty. Give it as an argument, or pipe it in.")
    return prompt
