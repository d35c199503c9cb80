"""`xinf launch`, `xinf list` and `xinf terminate`."""

import json
from typing import TYPE_CHECKING, Any

import click

from xinf.cli import options, terminal

if TYPE_CHECKING:
    from xinf.client import RESTfulClient

COLUMNS = {
    "UID": "id",
    "MODEL": "model_name",
    "ABILITIES": "model_ability",
    "ENGINE": "model_engine",
    "DEVICE": "device",
    "CONTEXT": "context_length",
}


@click.command(context_settings=options.OPEN_ENDED)
@click.argument("arguments", nargs=-1, metavar="MODEL [--ENGINE-OPTION VALUE]...")
@options.launch_fields
@options.client
def launch(client: "RESTfulClient", arguments: tuple[str, ...], **fields: Any) -> None:
    """Launch a model, wait until it is ready, and print its uid.

    MODEL is a catalog name, a hub id or a folder. Any other flag is an engine option, as in
    --max-num-seqs 8. Ctrl-C cancels the launch.
    """
    from xinf.cli import launching

    words, engine_options = options.split_engine_options(arguments)
    fields["model_name"], words = options.subject(fields["model_name"], words, "MODEL")
    options.at_most(0, words)
    launching.wait_for_local_server(client)
    terminal.write(launching.launch(client, fields | engine_options) + "\n")


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print the full descriptions as JSON.")
@options.client
def list_models(client: "RESTfulClient", as_json: bool) -> None:
    """List the running models."""
    models = list(client.list_models().values())
    if as_json:
        terminal.write(json.dumps(models, indent=2) + "\n")
    elif models:
        rows = [[_cell(model.get(field, "")) for field in COLUMNS.values()] for model in models]
        terminal.write_table([list(COLUMNS), *rows])
    else:
        terminal.note("No models are running. Start one with `xinf launch MODEL`.")


@click.command()
@click.argument("arguments", nargs=-1, metavar="UID")
@options.model_uid
@options.client
def terminate(client: "RESTfulClient", arguments: tuple[str, ...], model_uid: str | None) -> None:
    """Stop a model and free its memory."""
    model_uid, words = options.subject(model_uid, arguments, "UID")
    options.at_most(0, words)
    client.terminate_model(model_uid)
    terminal.note(f"Terminated {model_uid}.")


def _cell(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else str(value)
