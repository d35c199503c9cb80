"""`xinf register`, `unregister` and `registrations`: the families that are launched by name."""

import json
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from xinf.cli import options, terminal
from xinf.errors import InvalidRequestError

if TYPE_CHECKING:
    from xinf.client import RESTfulClient

_MAX_FILE_BYTES = 2**24

_model_type = click.option("--model-type", "-t", default="LLM", help="The kind. Default: LLM.")


@click.command()
@click.option(
    "--file",
    "-f",
    type=click.File("rb"),
    required=True,
    help="A family's JSON, or an array of them. - is stdin.",
)
@click.option("--persist", "-p", is_flag=True, help="Keep them when the server restarts.")
@click.option("--worker-ip", "-w", hidden=True)
@_model_type
@options.client
def register(
    client: "RESTfulClient", file: BinaryIO, persist: bool, worker_ip: str | None, model_type: str
) -> None:
    """Add the model families in a file to the catalog: all of them, or none."""
    from xinf.model.catalog import parse_families

    if worker_ip is not None:
        raise click.UsageError("A family is known to all workers. Give --worker-ip to the launch.")
    document = _read_text(file)
    try:
        families = parse_families(document)
    except InvalidRequestError as error:
        problem = error.message.removeprefix("model").lstrip(".: ")
        raise InvalidRequestError(f"{file.name}: {problem}") from None
    client.register_model(model_type, document, persist)
    terminal.write("".join(f"{family.model_name}\n" for family in families))
    if left_out := sorted({each for family in families for each in family.left_out()}):
        terminal.note(f"xinf does not use {', '.join(left_out)}.")
    if not persist:
        terminal.note("Registered until the server stops. With --persist it would outlast that.")


@click.command()
@click.argument("arguments", nargs=-1, metavar="NAME")
@click.option("--model-name", "-n", help="The same as NAME.")
@_model_type
@options.client
def unregister(
    client: "RESTfulClient", arguments: tuple[str, ...], model_name: str | None, model_type: str
) -> None:
    """Remove a registered family. Models that were launched from it keep running."""
    name, words = options.subject(model_name, arguments, "NAME")
    options.at_most(0, words)
    client.unregister_model(model_type, name)
    terminal.note(f"Unregistered {name}.")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@_model_type
@options.client
def registrations(client: "RESTfulClient", as_json: bool, model_type: str) -> None:
    """List the catalog: the built-in families and the registered ones."""
    families = client.list_model_registrations(model_type, detailed=True)
    if as_json:
        terminal.write(json.dumps(families, indent=2) + "\n")
    elif families:
        terminal.write_table(
            [["NAME", "ORIGIN", "ABILITIES", "SIZES", "FORMATS"], *map(_row, families)]
        )
    else:
        terminal.note(f"There are no {model_type} families.")


def _row(family: dict[str, Any]) -> list[str]:
    def offered(field: str) -> str:
        return ",".join(dict.fromkeys(str(spec[field]) for spec in family["model_specs"]))

    return [
        family["model_name"],
        "built-in" if family["is_builtin"] else "registered",
        ",".join(family["model_ability"]),
        offered("model_size_in_billions").replace("_", "."),
        offered("model_format"),
    ]


def _read_text(file: BinaryIO) -> str:
    """UTF-8, UTF-16 or UTF-32, with a byte order mark or without, and any kind of line end."""
    if len(data := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
        raise InvalidRequestError(f"{file.name} is over the limit of {_MAX_FILE_BYTES >> 20} MiB.")
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InvalidRequestError(
            f"{file.name}: line {line} is not {error.encoding.upper()} text. Save it as UTF-8."
        ) from None
