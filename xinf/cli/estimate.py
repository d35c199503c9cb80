"""`xinf cal-model-mem`: the memory that a model would take. It needs no server."""

from typing import TYPE_CHECKING, Any

import click

from xinf.cli import options, terminal

if TYPE_CHECKING:
    from xinf.model.survey import Survey

FORMATS = ["pytorch", "ggufv2", "gptq", "awq", "fp8", "fp4", "bnb", "mlx"]


@click.command("cal-model-mem")
@click.argument("arguments", nargs=-1, metavar="[MODEL]")
@click.option("--model-name", "-n", help="The same as MODEL.")
@click.option("--size-in-billions", "-s", "model_size_in_billions", help="As in 7, 1.8 or 1_8.")
@click.option("--model-format", "-f", type=click.Choice(FORMATS, case_sensitive=False))
@click.option("--quantization", "-q", help="As in Int4 or Q4_K_M.")
@click.option(
    "--context-length",
    "-c",
    type=click.IntRange(1, 2**31 - 1),
    required=True,
    help="The tokens that the KV cache holds.",
)
@click.option(
    "--kv-cache-dtype",
    type=click.Choice([8, 16, 32]),
    default=16,
    show_default=True,
    help="The bits of a value in the KV cache.",
)
def cal_model_mem(
    arguments: tuple[str, ...],
    model_name: str | None,
    context_length: int,
    kv_cache_dtype: int,
    **variant: str | None,
) -> None:
    """Estimate the GPU memory for a model and a context.

    MODEL is a built-in family, a hub id or a path here, and its weights are not downloaded. Without
    it, the estimate is for a typical model of the size. To ask a server what it would reserve, use
    `xinf launch --dry-run`.
    """
    from xinf.model.estimate import estimate

    names = options.at_most(1, [model_name, *arguments] if model_name else arguments)
    files = _survey(next(iter(names), None), variant)
    found = estimate(files, context_length, kv_cache_dtype)
    parts = {
        "Weights": found.weight_bytes,
        "KV cache": found.kv_bytes,
        "Overhead": found.overhead_bytes,
    }
    parts["Total"] = sum(parts.values())
    terminal.write_table([[name, f"{size / 2**20:>9,.0f} MiB"] for name, size in parts.items()])
    basis = f"the files of {names[0]}" if names else "a typical dense model of that size"
    terminal.note(f"From {basis} ({files.format}, quantization {files.quantization}).")


def _survey(name: str | None, variant: dict[str, Any]) -> "Survey":
    import asyncio

    from pydantic import ValidationError

    from xinf.model.catalog import builtin_families
    from xinf.model.download import survey
    from xinf.model.estimate import typical_model
    from xinf.model.resolve import resolve
    from xinf.protocol.body import explain
    from xinf.protocol.management import LaunchRequest

    try:
        request = LaunchRequest.model_validate({"model_name": name or "typical", **variant})
    except ValidationError as error:
        raise explain(error.errors()[0]) from None
    if name:
        spec = resolve(request, builtin_families())
        files = asyncio.run(survey(spec.source))
        if files.quantization == "none" and spec.quantization != "none":
            raise click.UsageError(f"The files of {name} are not quantized to {spec.quantization}.")
        return files
    if request.model_size_in_billions is None:
        raise click.UsageError("Give a MODEL, or --size-in-billions.")
    billions = float(request.model_size_in_billions.replace("_", "."))
    return typical_model(
        billions, request.model_format or "pytorch", request.quantization or "none"
    )
