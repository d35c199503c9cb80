"""`xinf engines`. It looks at this machine, and needs no server."""

import json
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import click

from xinf import settings
from xinf.cli import terminal
from xinf.errors import XinfError

if TYPE_CHECKING:
    from xinf.model.backends import Backend, Installation
    from xinf.model.installer import Recipe
    from xinf.model.llm.outside.isolated import IsolatedBackend


@click.group(invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_context
def engines(context: click.Context, as_json: bool) -> None:
    """Show which engines this machine can use, or install one."""
    if context.invoked_subcommand is not None:
        if as_json:
            raise click.UsageError("--json is only for the list of engines.")
        return
    from xinf.model import backends

    kinds = _device_kinds()
    found = {backend: _usable_on(kinds, backend.installation()) for backend in backends.engines()}
    if as_json:
        described = [{"name": backend.name, **asdict(here)} for backend, here in found.items()]
        terminal.write(json.dumps(described, indent=2) + "\n")
    else:
        header = ["ENGINE", "VERSION", "DEVICES", "FORMATS", "STATUS"]
        terminal.write_table([header, *(_row(*pair) for pair in found.items())])


@engines.command()
@click.argument("engine")
@click.option(
    "--device",
    type=click.Choice(["cuda", "cpu"]),
    help="What it will run on. Default: cuda if this machine has an NVIDIA GPU.",
)
@click.option("--force", is_flag=True, help="Build it again even if it is up to date.")
def install(engine: str, device: str | None, force: bool) -> None:
    """Install vllm or sglang, into an environment of its own under XINF_HOME.

    The environment in use is replaced only once the new one works. Running models keep theirs.
    """
    from xinf.model import installer

    backend = _installable(engine)
    device = device or ("cuda" if "cuda" in _device_kinds() else "cpu")
    recipe = _recipe(backend, device)
    if force or not installer.is_installed(recipe):
        if device == "cpu":
            terminal.note(
                f"Without a GPU, {backend.name} runs on plain PyTorch, which is enough to try it. "
                "The built-in engine and llama.cpp are the ones that are tuned for a CPU."
            )
        terminal.note(f"Installing {' '.join(recipe.requirements)}. It takes several GB of disk.")
    was_built = installer.install(recipe, terminal.note, force=force)
    state = "is now installed" if was_built else "is already installed"
    terminal.note(
        f"{backend.name} {state} for {device}, in {settings.engines_dir() / recipe.engine}."
    )
    if settings.engine_python(recipe.engine):
        variable = settings.engine_python_variable(recipe.engine)
        terminal.note(f"{variable} names another environment. Unset it to use this one.")


def _installable(name: str) -> "type[IsolatedBackend]":
    from xinf.model import backends
    from xinf.model.llm.outside.isolated import IsolatedBackend

    backend = next((each for each in backends.engines() if each.name.lower() == name.lower()), None)
    if backend is None:
        names = [each.package for each in backends.engines() if issubclass(each, IsolatedBackend)]
        raise click.UsageError(f"There is no engine named {name!r}. Choose {' or '.join(names)}.")
    if not issubclass(backend, IsolatedBackend):
        state = backend.installation().problem or "it is ready"
        raise XinfError(f"{backend.name} runs in xinf's own environment, where {state}.")
    return backend


def _recipe(backend: "type[IsolatedBackend]", device: str) -> "Recipe":
    from xinf.model.installer import Recipe, supported_requirements

    own_build = f"set {settings.engine_python_variable(backend.package)} to its Python"
    if sys.platform != "linux":
        raise XinfError(
            f"{backend.name}'s packages are for Linux. To use a build of your own, {own_build}."
        )
    recipe = Recipe(backend.package, supported_requirements(backend.package))
    if device == "cuda":
        return recipe
    if backend.gpu_packages is None:
        raise XinfError(
            f"{backend.name}'s package has no CPU kernels, so it can serve nothing without an "
            "NVIDIA GPU. Add --device cuda to install it all the same, as for an image. To use a "
            f"CPU build of your own, {own_build}."
        )
    return replace(recipe, left_out=backend.gpu_packages)


def _device_kinds() -> set[str]:
    from xinf.cluster.hardware import Hardware

    return {device.kind for device in Hardware().devices()}


def _usable_on(kinds: set[str], here: "Installation") -> "Installation":
    """With the devices that this machine has too. A problem leaves it nothing."""
    usable = tuple(kind for kind in here.device_kinds if kind in kinds)
    if here.problem is None and usable:
        return replace(here, device_kinds=usable)
    lacking = f"it is built for {' or '.join(here.device_kinds)}, which this machine does not have"
    return replace(here, problem=here.problem or lacking, device_kinds=(), formats=())


def _row(backend: "type[Backend]", here: "Installation") -> list[str]:
    cells = (here.version, ",".join(here.device_kinds), ",".join(here.formats))
    status = here.problem or f"usable{_version_remark(backend, here)}"
    return [backend.name, *(cell or "-" for cell in cells), status]


def _version_remark(backend: "type[Backend]", here: "Installation") -> str:
    """Flags change between an engine's releases."""
    from xinf.model.installer import supported_requirements
    from xinf.model.llm.outside.isolated import IsolatedBackend

    if not issubclass(backend, IsolatedBackend):
        return ""
    supported = supported_requirements(backend.package)
    release = (here.version or "").partition("+")[0]
    is_supported = f"{backend.package}=={release}" in supported
    return "" if is_supported else f", but xinf is written for {' '.join(supported)}"
