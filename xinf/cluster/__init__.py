"""The supervisor, the workers and the model processes, and how they talk."""

import sys
from types import ModuleType


def _import_xoscar() -> None:
    """Without pandas and scipy, which it only serializes. They cost a process 0.6 s and 40 MB."""
    left_out = [
        name for name in ("pandas", "xoscar.serialization.scipy") if name not in sys.modules
    ]
    sys.modules.update({name: ModuleType(name) for name in left_out})
    try:
        import xoscar  # noqa: F401
    finally:
        for name in left_out:
            del sys.modules[name]


_import_xoscar()
