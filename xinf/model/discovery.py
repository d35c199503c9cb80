"""Finds the modules that register something, so that nobody keeps a list of them."""

from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

_ROOT = Path(__file__).parent


def discover(decorator: str, entry_point_group: str) -> None:
    """Import every module under `xinf.model` that uses `@decorator`, then other packages' plugins.

    Modules are picked by their text. Importing them all would load torch into the API process.
    """
    for path in sorted(_ROOT.rglob("*.py")):
        if f"\n@{decorator}" in path.read_text(encoding="utf-8"):
            parts = path.relative_to(_ROOT).with_suffix("").parts
            import_module(".".join((__package__, *parts)).removesuffix(".__init__"))
    for plugin in entry_points(group=entry_point_group):
        plugin.load()
