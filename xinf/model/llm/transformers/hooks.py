"""Lets one step read or change what a stock module returns."""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


def after(module: nn.Module, edit: Callable[[Any, Any], Any]) -> RemovableHandle:
    """For a `with` block. `edit` gets the first argument and the output, and may replace that.

    It is for this thread's calls only, since the image encoder's thread embeds tokens too.
    """
    thread = threading.get_ident()

    def hook(_: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
        if threading.get_ident() == thread:
            return edit(arguments[0] if arguments else None, output)
        return None

    return module.register_forward_hook(hook)
