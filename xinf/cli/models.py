"""`xinf launch`, `xinf list`, `xinf scale`, `xinf terminate` and `xinf workers`."""

import json
from typing import TYPE_CHECKING, Any

import click

from xinf.cli import launch_flags, options, terminal

if TYPE_CHECKING:
    from xinf.client import RESTfulClient

COLUMNS = {
    "UID": "id",
    "MODEL": "model_name",
    "TYPE": "model_type",
    "STATE": "state",
    "REPLICAS": "replicas",
    "ABILITIES": "model_ability",
    "ENGINE": "model_engine",
    "DEVICE": "device",
    "CONTEXT": "context_length",
}


@click.command(cls=launch_flags.OpenEnded)
@click.argument("arguments", nargs=-1, metavar="MODEL [--ENGINE-OPTION VALUE]...")
@launch_flags.model
@launch_flags.placement
@click.option("--dry-run", is_flag=True, help="Show where it would run, and start nothing.")
@options.client
def launch(
    client: "RESTfulClient", arguments: tuple[str, ...], dry_run: bool, **flags: Any
) -> None:
    """Launch a model, wait until it is ready, and print its uid.

    MODEL is a catalog name, a hub id, a folder or a GGUF file. Any other flag is an engine
    option, as in --max-num-seqs 8. Ctrl-C cancels the launch.
    """
    from xinf.cli import launching

    fields, words = launch_flags.read(arguments, flags)
    options.at_most(0, words)
    launching.wait_for_local_server(client)
    if dry_run:
        _write_plan(client.plan_launch(**launching.for_server(client, fields)))
    else:
        terminal.write(launching.launch(client, fields) + "\n")


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print the full descriptions as JSON.")
@options.client
def list_models(client: "RESTfulClient", as_json: bool) -> None:
    """List the launched models."""
    models = list(client.list_models().values())
    if as_json:
        terminal.write(json.dumps(models, indent=2) + "\n")
    elif models:
        terminal.write_table([list(COLUMNS), *map(_model_row, models)])
        for model in models:
            if model.get("error"):
                terminal.note(f"{model['id']}: {model['error']}")
    else:
        terminal.note("No models are running. Start one with `xinf launch MODEL`.")


@click.command()
@click.argument("uid")
@click.argument("replicas", type=int)
@options.client
def scale(client: "RESTfulClient", uid: str, replicas: int) -> None:
    """Change a model's number of replicas while it serves. Also retries one that has failed."""
    client.scale_model(uid, replicas)
    terminal.note(f"{uid} has {replicas} replica{'s' * (replicas > 1)}.")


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


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the full descriptions as JSON.")
@options.client
def workers(client: "RESTfulClient", as_json: bool) -> None:
    """List the live workers, with the memory of each device."""
    found = client.get_workers_info()
    if as_json:
        terminal.write(json.dumps(found, indent=2) + "\n")
    elif found:
        header = ["WORKER", "DEVICE", "TOTAL", "FREE", "AVAILABLE", "MODELS"]
        rows = [_device_row(worker, device) for worker in found for device in worker["devices"]]
        terminal.write_table([header, *rows])
    else:
        terminal.note("No workers have joined. Start one with `xinf worker --endpoint URL`.")


def _model_row(model: dict[str, Any]) -> list[str]:
    heads = [part for part in model.get("replicas", ()) if not part.get("rank")]
    ready = sum(head["stage"] == "ready" for head in heads)
    shown = model | {"replicas": f"{ready}/{model.get('replica', 1)}"}
    return [_cell(shown.get(field, "")) for field in COLUMNS.values()]


def _device_row(worker: dict[str, Any], device: dict[str, Any]) -> list[str]:
    is_cpu = device["kind"] == "cpu"
    uids = [
        replica["model_uid"]
        for replica in worker["replicas"]
        if (not replica["gpus"] if is_cpu else device["index"] in replica["gpus"])
    ]
    sizes = (_gib(device[f"{kind}_bytes"]) for kind in ("total", "free", "available"))
    name = "cpu" if is_cpu else f"{device['kind']}:{device['index']} ({device['name']})"
    return [worker["address"], name, *sizes, _cell(uids)]


def _write_plan(plan: dict[str, Any]) -> None:
    rows = [
        [
            replica["worker"],
            _cell([f"gpu:{index}" for index in replica["gpus"]] or "cpu"),
            _gib(replica["reserved_bytes"]),
            _gib(replica["kv_bytes"]),
        ]
        for replica in plan["replicas"]
    ]
    header = ["WORKER", "DEVICE", "MEMORY", "OF WHICH KV"]
    if all(layers := [replica.get("layers") for replica in plan["replicas"]]):
        header.append("LAYERS")
        rows = [
            [*row, f"{start} to {end - 1}"] for row, (start, end) in zip(rows, layers, strict=True)
        ]
    terminal.write_table([header, *rows])
    terminal.write(f"Engine: {plan['model_engine']}. {plan['engine_reason']}\n")
    if plan["evicts"]:
        terminal.write(f"To make room, these would go to sleep: {', '.join(plan['evicts'])}\n")


def _cell(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else str(value)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
