"""`xinf adapters`: the LoRA adapters of running models."""

from typing import TYPE_CHECKING

import click

from xinf.cli import options, terminal

if TYPE_CHECKING:
    from xinf.client import RESTfulClient


@click.group()
def adapters() -> None:
    """List, load and unload LoRA adapters."""


@adapters.command("list")
@options.client
def list_adapters(client: "RESTfulClient") -> None:
    """List the adapters of every model."""
    rows = [
        [f"{uid}:{name}", path]
        for uid, model in client.list_models().items()
        for name, path in model["adapters"].items()
    ]
    if rows:
        terminal.write_table([["MODEL", "PATH"], *rows])
    else:
        terminal.note("No model has an adapter. Add one with `xinf adapters load UID NAME PATH`.")


@adapters.command()
@click.argument("uid")
@click.argument("name")
@click.argument("path")
@options.client
def load(client: "RESTfulClient", uid: str, name: str, path: str) -> None:
    """Add an adapter to a running model, and print the name to call it by.

    PATH is a folder that PEFT saved, on the model's workers.
    """
    from xinf.cli import launching

    lora = {"lora_name": name, "local_path": path}
    fields = launching.for_server(client, {"peft_model_config": {"lora_list": [lora]}})
    [lora] = fields["peft_model_config"]["lora_list"]
    terminal.write(client.load_adapter(uid, name, lora["local_path"]) + "\n")


@adapters.command()
@click.argument("uid")
@click.argument("name")
@options.client
def unload(client: "RESTfulClient", uid: str, name: str) -> None:
    """Remove an adapter. Its requests finish first, and its contexts end."""
    client.unload_adapter(uid, name)
    terminal.note(f"Unloaded {uid}:{name}.")
