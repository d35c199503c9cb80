"""The flags and arguments that several commands share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from xinf.cli import logins

if TYPE_CHECKING:
    from xinf.client import RESTfulClient

F = TypeVar("F", bound=Callable[..., Any])

PORT = click.IntRange(1, 65535)


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _connect(context: click.Context, _: click.Parameter, url: str | None) -> "RESTfulClient":
    return context.with_resource(logins.connect(url, context.meta.get("xinf.api_key")))


def _keep_key(context: click.Context, _: click.Parameter, key: str | None) -> None:
    context.meta["xinf.api_key"] = key


client = together(
    click.option(
        "--endpoint",
        "-e",
        "client",
        metavar="URL",
        callback=_connect,
        help="The server. Default: XINF_ENDPOINT, or http://127.0.0.1:9997.",
    ),
    click.option(
        "--api-key",
        "-ak",
        is_eager=True,  # before `_connect`
        expose_value=False,
        callback=_keep_key,
        help="The key to send. Default: XINF_API_KEY, or the one from `xinf login`.",
    ),
)

model_uid = click.option("--model-uid", "-u", help="The same as UID.")

thinking = click.option(
    "--enable-thinking/--disable-thinking",
    default=None,
    help="Whether a model that can reason does so. Default: its own choice.",
)

sampling = together(
    click.option("--max-tokens", "--max_tokens", type=int, help="The most tokens in a reply."),
    click.option("--temperature", type=float, help="0 always picks the likeliest token."),
    click.option("--seed", type=int, help="The same seed gives the same reply."),
)

stream = click.option("--stream", type=bool, default=True, help="False waits for the whole reply.")

system = click.option("--system", help="A system message to begin the chat with.")


def subject(flag: str | None, words: Sequence[str], name: str) -> tuple[str, list[str]]:
    """What a command acts on, from its flag or else its first argument; and the other arguments."""
    if flag is not None:
        return flag, list(words)
    if not words:
        raise click.UsageError(f"Missing argument {name}.")
    return words[0], list(words[1:])


def at_most(count: int, words: Sequence[str]) -> Sequence[str]:
    if len(words) > count:
        raise click.UsageError(f"Unexpected argument {words[count]!r}. Quote text that has spaces.")
    return words
