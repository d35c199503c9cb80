"""`xinf register`, `unregister` and `registrations`: the families that are launched by name."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from xinf.cli import files, options, terminal
from xinf.errors import InvalidRequestError

if TYPE_CHECKING:
    from xinf.client import RESTfulClient

_TYPES = ("LLM", "embedding", "rerank", "audio")


def _model_type(default: str) -> Callable[[options.F], options.F]:
    def spell(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
        return next((each for each in _TYPES if each.lower() == (given or "").lower()), given)

    summary = f"{', '.join(_TYPES)}. Default: {default}."
    return click.option("--model-type", "-t", callback=spell, help=summary)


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
@_model_type("as its fields say")
@options.client
def register(
    client: "RESTfulClient",
    file: BinaryIO,
    persist: bool,
    worker_ip: str | None,
    model_type: str | None,
) -> None:
    """Add the model families in a file to the catalog: all of them, or none."""
    from xinf.model.catalog import parse_families
    from xinf.model.kinds import KINDS

    if worker_ip is not None:
        raise click.UsageError("A family is known to all workers. Give --worker-ip to the launch.")
    document = files.read_text(file)
    try:
        families = parse_families(document, next((k for k in KINDS if k == model_type), None))
    except InvalidRequestError as error:
        problem = error.message.removeprefix("model").lstrip(".: ")
        raise InvalidRequestError(f"{file.name}: {problem}") from None
    if len(kinds := {family.kind for family in families}) > 1:
        raise InvalidRequestError(
            f"{file.name} mixes the types {' and '.join(sorted(kinds))}. Give each its own file."
        )
    client.register_model(model_type or families[0].kind, document, persist)
    terminal.write("".join(f"{family.model_name}\n" for family in families))
    if left_out := sorted({each for family in families for each in family.left_out()}):
        terminal.note(f"xinf does not use {', '.join(left_out)}.")
    if not persist:
        terminal.note("Registered until the server stops. With --persist it would outlast that.")


@click.command()
@click.argument("arguments", nargs=-1, metavar="NAME")
@click.option("--model-name", "-n", help="The same as NAME.")
@_model_type("its own")
@options.client
def unregister(
    client: "RESTfulClient",
    arguments: tuple[str, ...],
    model_name: str | None,
    model_type: str | None,
) -> None:
    """Remove a registered family. Models that were launched from it keep running."""
    name, words = options.subject(model_name, arguments, "NAME")
    options.at_most(0, words)
    client.unregister_model(model_type or _type_of(client, name), name)
    terminal.note(f"Unregistered {name}.")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@_model_type("all")
@options.client
def registrations(client: "RESTfulClient", as_json: bool, model_type: str | None) -> None:
    """List the catalog: the built-in families and the registered ones."""
    listed = [
        (kind, family)
        for kind in ([model_type] if model_type else _TYPES)
        for family in client.list_model_registrations(kind, detailed=True)
    ]
    if as_json:
        families = [family | {"model_type": kind} for kind, family in listed]
        terminal.write(json.dumps(families, indent=2) + "\n")
    elif listed:
        header = ["NAME", "TYPE", "ORIGIN", "ABILITIES", "SIZES", "FORMATS"]
        terminal.write_table([header, *(_row(*pair) for pair in listed)])
    else:
        terminal.note(f"There are no {model_type} families.")


def _type_of(client: "RESTfulClient", name: str) -> str:
    """Any type for a name that is unknown, so that the server can say so."""
    for kind in _TYPES:
        families = client.list_model_registrations(kind)
        if any(family["model_name"].lower() == name.lower() for family in families):
            return kind
    return _TYPES[0]


def _row(kind: str, family: dict[str, Any]) -> list[str]:
    def offered(field: str) -> str:
        specs = family.get("model_specs", [family])  # an audio family is its own one spec
        return ",".join(dict.fromkeys(str(spec.get(field, "-")) for spec in specs))

    return [
        family["model_name"],
        kind,
        "built-in" if family["is_builtin"] else "registered",
        ",".join(family.get("model_ability", ())) or "-",
        offered("model_size_in_billions").replace("_", "."),
        offered("model_format"),
    ]
