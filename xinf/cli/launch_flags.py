"""The flags of a launch, which are Xinference's. Each arrives as a field of the launch's body."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import click

from xinf.cli import options

_WORDS = {"None": None, "True": True, "False": False}
_INTEGER = re.compile(r"[+-]?\d{1,100}", re.ASCII)
_DECIMAL = re.compile(r"[+-]?(\d+\.\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)

Pairs = Sequence[tuple[str, str]]


class OpenEnded(click.Command):
    """A command that also takes engine options, which click cannot know: each engine has its own.

    They reach it whole among its arguments. click's `ignore_unknown_options` would not do: it
    finds the flag -s inside the prompt "- a list", and -e inside the value -1e-3.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        arity = {
            flag: 0 if option.is_flag else option.nargs
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
            for flag in (*option.opts, *option.secondary_opts)
        }
        known: list[str] = []
        others: list[str] = []
        remaining = iter(args)
        for argument in remaining:
            if argument == "--":
                others += remaining
            elif argument in arity:
                values = list(islice(remaining, arity[argument]))
                if len(values) < arity[argument]:
                    return super().parse_args(ctx, [argument, *values])  # which says so
                known += [argument, *values]
            elif argument.partition("=")[0] in arity or argument[:2] in arity:
                known.append(argument)  # with its value attached
            else:
                takes_value = re.fullmatch(r"--[^ =]+", argument)
                others += [argument, *islice(remaining, 1 if takes_value else 0)]
        return super().parse_args(ctx, [*known, "--", *others])


def _indices(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(index) for index in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list like 0,1.") from None


def _gpu_count(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    return "0" if text and text.lower() == "none" else text  # Xinference's word for the CPU


def _array(_: click.Context, __: click.Parameter, text: str | None) -> list[Any] | None:
    if text is None:
        return None
    if not isinstance(entries := _typed(text), list):
        raise click.BadParameter(f"{text!r:.80} is not a JSON array.")
    return entries


def _adapters(_: click.Context, __: click.Parameter, pairs: Pairs) -> dict[str, Any] | None:
    adapters = [{"lora_name": name, "local_path": path} for name, path in pairs]
    return {"lora_list": adapters} if adapters else None


def _texts_by_name(_: click.Context, __: click.Parameter, pairs: Pairs) -> dict[str, str] | None:
    return dict(pairs) or None


def _values_by_name(_: click.Context, __: click.Parameter, pairs: Pairs) -> dict[str, Any] | None:
    return {name: _typed(value) for name, value in pairs} or None


def _listed(_: click.Context, __: click.Parameter, values: Sequence[str]) -> list[str] | None:
    return list(values) or None


def _pairs(*names: str, **attributes: Any) -> Any:
    return click.option(*names, type=(str, str), multiple=True, **attributes)


model = options.together(
    click.option("--model-name", "-n", help="The same as MODEL."),
    click.option("--model-uid", "-u", help="The name that requests use. Default: the model's."),
    click.option("--context-length", type=int, help="The most tokens of a prompt and its reply."),
    click.option(
        "--model-type", "-t", help="LLM, embedding, rerank or audio. Default: as its files say."
    ),
    click.option("--model-engine", "-en", help="The engine. Default: the best that can run it."),
    click.option(
        "--size-in-billions", "-s", "model_size_in_billions", help="A catalog family's size."
    ),
    click.option("--model-format", "-f", help="A catalog family's format."),
    click.option("--quantization", "-q", help="A catalog family's or a GGUF's, or int8 on a CPU."),
    click.option("--model-path", "-mp", help="A folder or GGUF file to use, not a download."),
    click.option("--download-hub", help="huggingface, modelscope or openmind_hub."),
    options.thinking,
    click.option("--trust-remote-code", type=bool, help="Run the model's own Python files."),
    _pairs(
        "--lora-modules",
        "-lm",
        "peft_model_config",
        metavar="NAME PATH",
        callback=_adapters,
        help="A LoRA adapter. May be repeated.",
    ),
    _pairs(
        "--env",
        "-ev",
        "envs",
        metavar="NAME VALUE",
        callback=_texts_by_name,
        help="A variable for the model's process. May be repeated.",
    ),
    # Known so that the server refuses them by name, and no short form is misread as other flags.
    _pairs("--quantization-config", "-qc", callback=_values_by_name, hidden=True),
    click.option("--enable-virtual-env/--disable-virtual-env", default=None, hidden=True),
    click.option(
        "--virtual-env-package",
        "-vp",
        "virtual_env_packages",
        multiple=True,
        callback=_listed,
        hidden=True,
    ),
    click.option(
        "--virtual-env-find-link",
        "virtual_env_find_links",
        multiple=True,
        callback=_listed,
        hidden=True,
    ),
)

placement = options.together(
    click.option("--replica", "-r", type=int, help="How many copies serve it. Default: 1."),
    click.option("--n-worker", type=int, help="How many workers each replica spans. Default: 1."),
    click.option("--shards", type=int, help="Divide its layers among this many workers."),
    click.option("--n-gpu", callback=_gpu_count, help="GPUs for each replica; 0 is the CPU."),
    click.option("--gpu-idx", callback=_indices, help="The GPUs that it may use, as in 0,1."),
    click.option("--worker-ip", help="The host or address of the workers that it may use."),
    click.option(
        "--replica-config",
        "--replica_config",
        "replica_config",
        metavar="JSON",
        callback=_array,
        help="A place for each replica, as an array.",
    ),
    click.option(
        "--idle-timeout",
        type=float,
        metavar="SECONDS",
        help="Free its memory when it is idle or others need it. A request wakes it.",
    ),
)


def read(arguments: Sequence[str], flags: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The launch's body, and the plain arguments that follow MODEL."""
    words, engine_options = split_engine_options(arguments)
    fields = {name: value for name, value in flags.items() if value is not None}
    for name, value in engine_options.items():
        if value is not None and fields.setdefault(name, value) != value:
            raise click.UsageError(f"{name} is given twice, as {fields[name]!r} and {value!r}.")
    fields["model_name"], words = options.subject(fields.get("model_name"), words, "MODEL")
    return fields, words


def split_engine_options(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Part the plain arguments from `--name value` and `--name=value`. The server checks those."""
    words, engine_options = [], {}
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
        engine_options[name] = _typed(value)
    return words, engine_options


def _typed(value: str) -> Any:
    """JSON, or Python's spelling of a number, a boolean or `None`. Anything else is text."""
    if value in _WORDS:
        return _WORDS[value]
    if _INTEGER.fullmatch(value):
        return int(value)
    if _DECIMAL.fullmatch(value):
        return float(value)
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
