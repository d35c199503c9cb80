"""The flags and arguments that several commands share."""

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from xinf.client import RESTfulClient

F = TypeVar("F", bound=Callable[..., Any])

PORT = click.IntRange(1, 65535)

# For commands that take engine options, which click cannot know: each backend has its own.
OPEN_ENDED = {"ignore_unknown_options": True}


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _connect(context: click.Context, _: click.Parameter, url: str | None) -> "RESTfulClient":
    from xinf.client import RESTfulClient

    return context.with_resource(RESTfulClient(url, context.meta.get("xinf.api_key")))


def _keep_key(context: click.Context, _: click.Parameter, key: str | None) -> None:
    context.meta["xinf.api_key"] = key


def _indices(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(index) for index in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list like 0,1.") from None


def _gpu_count(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    return "0" if text and text.lower() == "none" else text  # Xinference's word for the CPU


client = _together(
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
        help="The key to send. Default: XINF_API_KEY.",
    ),
)

model_uid = click.option("--model-uid", "-u", help="The same as UID.")

launch_fields = _together(
    click.option("--model-name", "-n", help="The same as MODEL."),
    click.option("--model-uid", "-u", help="The name that requests use. Default: the model's."),
    click.option("--context-length", type=int, help="The most tokens of a prompt and its reply."),
    click.option("--model-type", "-t", help="The kind of model, such as LLM."),
    click.option("--model-engine", "-en", help="The backend. Default: the first that matches."),
    click.option(
        "--size-in-billions", "-s", "model_size_in_billions", help="A catalog family's size."
    ),
    click.option("--model-format", "-f", help="A catalog family's format."),
    click.option("--quantization", "-q", help="A catalog family's quantization."),
    click.option("--model-path", help="A folder on the server to use in place of a download."),
)

placement_fields = _together(
    click.option("--replica", "-r", type=int, help="How many copies serve it. Default: 1."),
    click.option("--n-gpu", callback=_gpu_count, help="GPUs for each replica; 0 is the CPU."),
    click.option("--gpu-idx", callback=_indices, help="The GPUs that it may use, as in 0,1."),
    click.option("--worker-ip", help="The host or address of the workers that it may use."),
    click.option(
        "--idle-timeout",
        type=float,
        metavar="SECONDS",
        help="Free its memory when it is idle or others need it. A request wakes it.",
    ),
)

sampling = _together(
    click.option("--max-tokens", "--max_tokens", type=int, help="The most tokens in a reply."),
    click.option("--temperature", type=float, help="0 always picks the likeliest token."),
    click.option("--seed", type=int, help="The same seed gives the same reply."),
)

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


def split_engine_options(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Part the plain arguments from `--name value` and `--name=value`. The server checks those."""
    words, options = [], {}
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-") or " " in argument.partition("=")[0]:
            words.append(argument)
            continue
        flag, equals, value = argument.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if not flag.startswith("--") or name == "wait_ready":
            raise click.NoSuchOption(flag)
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise click.UsageError(f"{flag} is not a flag; as an engine option it needs a value.")
        options[name] = _typed(value)
    return words, options


def _typed(value: str) -> Any:
    """Numbers, booleans, lists and objects are read as JSON. Anything else is text."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value
