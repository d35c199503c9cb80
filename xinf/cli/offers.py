"""`xinf engine`: what the cluster's engines offer for one catalog family."""

from typing import TYPE_CHECKING, Any

import click

from xinf.cli import options, terminal
from xinf.errors import InvalidRequestError

if TYPE_CHECKING:
    from xinf.client import RESTfulClient

HEADER = ["ENGINE", "FORMAT", "SIZE", "QUANTIZATION"]


@click.command()
@click.argument("arguments", nargs=-1, metavar="MODEL")
@click.option("--model-name", "-n", help="The same as MODEL.")
@click.option("--model-engine", "-en", help="Only this engine.")
@click.option("--model-format", "-f", help="Only this format.")
@click.option("--model-size-in-billions", "--size-in-billions", "-s", help="Only this size.")
@click.option("--quantization", "-q", help="Only this quantization.")
@options.client
def engine(
    client: "RESTfulClient",
    arguments: tuple[str, ...],
    model_name: str | None,
    model_engine: str | None,
    model_format: str | None,
    model_size_in_billions: str | None,
    quantization: str | None,
) -> None:
    """List the engines and variants that can run a catalog model."""
    model_name, words = options.subject(model_name, arguments, "MODEL")
    options.at_most(0, words)
    offers = client.query_engine_by_model_name(model_name, None)
    asked = {name: offer for name, offer in offers.items() if _matches(model_engine, name)}
    if not asked and model_engine is not None:
        raise InvalidRequestError(
            f"There is no engine named {model_engine!r}. Choose from {', '.join(offers)}."
        )
    wanted = model_engine, model_format, model_size_in_billions, quantization
    rows = [
        row
        for name, offer in asked.items()
        for row in _rows(name, offer)
        if all(map(_matches, wanted, row))
    ]
    refusals = [f"{name}: {offer}." for name, offer in asked.items() if isinstance(offer, str)]
    if not rows:
        raise InvalidRequestError(
            f"No variant of {model_name} that matches can run here. {' '.join(refusals)}"
        )
    terminal.write_table([HEADER, *rows])
    for refusal in refusals:
        terminal.note(refusal)


def _rows(engine: str, offer: list[dict[str, Any]] | str) -> list[list[str]]:
    return [
        [engine, variant["model_format"], str(variant["model_size_in_billions"] or "-"), each]
        for variant in (offer if isinstance(offer, list) else [])
        for each in variant["quantizations"]
    ]


def _matches(wanted: str | None, found: str) -> bool:
    """In any case, and with a size spelled 0_5 or 0.5."""
    return wanted is None or wanted.lower().replace(".", "_") == found.lower().replace(".", "_")
