"""`xinf batch`: answer the rows of a file, and carry on where an earlier run stopped."""

import json
import os
import sys
from typing import TYPE_CHECKING, Any

import click

from xinf.cli import options, terminal
from xinf.errors import XinfError

if TYPE_CHECKING:
    from xinf.client import RESTfulClient


def _read_config(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Any]:
    try:
        config = json.loads("{}" if text is None else text)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise click.BadParameter("""it should be a JSON object, such as '{"top_p": 0.9}'.""")
    return config


@click.command()
@click.argument("source", metavar="INPUT")
@click.option("--output", "-o", required=True, metavar="FILE", help="Where the results go.")
@click.option("--model", "--model-uid", "-u", metavar="UID", help="For rows that name none.")
@options.sampling
@click.option(
    "--generate-config",
    "config",
    metavar="JSON",
    callback=_read_config,
    help="Further request fields, for rows that lack them.",
)
@click.option("--concurrency", default=32, show_default=True, help="Rows under way at once.")
@click.option("--overwrite", is_flag=True, help="Replace the output, and reuse none of it.")
@options.client
def batch(
    client: "RESTfulClient",
    source: str,
    output: str,
    config: dict[str, Any],
    concurrency: int,
    overwrite: bool,
    **flags: Any,
) -> None:
    """Answer each row of a JSONL file. Running it again does only what is left."""
    from xinf.cli.batch_progress import Display

    flags = {name: value for name, value in flags.items() if value is not None}
    for name in flags.keys() & config.keys():
        raise click.UsageError(f"{name} is both a flag and in --generate-config.")
    display = Display()
    try:
        with display:
            summary = client.run_batch(
                source,
                output,
                generate_config=config | flags,
                concurrency=concurrency,
                overwrite=overwrite,
                on_progress=display.show,
            )
    except (KeyboardInterrupt, XinfError) as error:
        if display.kept:
            terminal.note(f"{display.kept}, and kept. Run the same command to carry on.")
        if isinstance(error, XinfError) and error.code == "invalid_rows":
            terminal.note(f"Error: {error.message}")  # with a line for each
            sys.exit(1)
        raise
    _report(summary, source, output)


def _report(summary: dict[str, Any], source: str, output: str) -> None:
    lines = [
        "Rows: {total}. {succeeded} succeeded ({reused} in earlier runs), and {failed} failed.",
        "Tokens: {prompt_tokens} prompt, {completion_tokens} completion.",
        "Time: {seconds:.1f} s.",
    ]
    if summary["latency"]:
        lines += ["Latency: p50 {p50:.2f} s, p90 {p90:.2f} s, p99 {p99:.2f} s."]
    terminal.write("\n".join(lines).format_map(summary | (summary["latency"] or {})) + "\n")
    if count := summary["replaced"]:
        aside = f"{os.path.realpath(output)}.replaced"
        terminal.note(f"Earlier results that fit no row any more ({count}) were moved to {aside}.")
    if summary["input_changed"]:
        terminal.note(f"{source} changed while the job ran. Run it again to take the changes in.")
    if count := summary["failed"]:
        raise XinfError(
            f"{count} of {summary['total']} rows failed. Each has its `error` in {output}, and "
            "the same command tries them again."
        )
