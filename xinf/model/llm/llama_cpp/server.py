"""The main module of llama.cpp's process. Its one argument is a JSON file of `CommonParams`.

Without an argument, it prints the names of the devices that this build can use.
"""

import json
import signal
import sys
from collections.abc import Mapping
from enum import Enum
from functools import reduce
from pathlib import Path
from typing import Any

import xllamacpp


def _params(settings: Mapping[str, Any]) -> Any:
    params = xllamacpp.CommonParams()
    for path, value in settings.items():
        *parents, name = path.split(".")
        owner = reduce(getattr, parents, params)
        default = getattr(owner, name)
        if isinstance(default, Enum):
            [value] = (each for each in type(default) if _short_name(each) == value)
        elif name == "lora_adapters":
            value = [xllamacpp.CommonAdapterLoraInfo(file, 1.0) for file in value]
        elif name == "tensor_split":
            value = [*value, *default[len(value) :]]
        setattr(owner, name, value)
    return params


def _short_name(member: Enum) -> str:
    """GGML_TYPE_Q8_0 is q8_0."""
    return member.name.lower().removeprefix(f"{type(member).__name__}_")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*(device["name"] for device in xllamacpp.get_device_info()))
    else:
        try:
            server = xllamacpp.Server(_params(json.loads(Path(sys.argv[1]).read_bytes())))
        except RuntimeError:
            sys.exit(1)  # it has logged the cause, which a traceback would push out of sight
        for number in (signal.SIGINT, signal.SIGTERM):  # llama.cpp's would leave us here, idle
            signal.signal(number, signal.SIG_DFL)
        signal.pause()
