"""Reads the metadata at the head of a GGUF file, and says it in transformers' terms.

The `gguf` package's reader makes an array for each token, which takes ten seconds on a vocabulary
of 150,000, and it needs the whole file. This one takes a stream, so it can read from a hub.
"""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from xinf.errors import LaunchError

_MAX_BYTES = 2**27  # the largest vocabularies take a tenth of these
_MAX_VALUES = 2**23
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # as `struct` spells them

# By the value of `general.file_type`. A dash is a number that is no longer used.
_FILE_TYPES = (
    "F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M "
    "Q6_K IQ2_XXS IQ2_XS Q2_K_S IQ3_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ3_M IQ2_S IQ2_M IQ4_XS IQ1_M "
    "BF16 - - - TQ1_0 TQ2_0 MXFP4_MOE NVFP4 Q1_0"
).split()

_CONFIG_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "num_kv_shared_layers": "attention.shared_kv_layers",
}


def read_metadata(path: Path) -> dict[str, Any]:
    """Every key of a file. Arrays are lists, and bytes that are not UTF-8 become surrogates."""
    try:
        with path.open("rb") as file:
            return parse_metadata(file, str(path))
    except OSError as error:
        raise LaunchError(f"Cannot read {path}: {error.strerror}.") from error


def parse_metadata(stream: BinaryIO, name: str) -> dict[str, Any]:
    """Reads no further than the metadata's end."""
    try:
        return _Reader(stream).metadata()
    except ValueError as error:
        raise LaunchError(f"{name} is not a usable GGUF file: {error}.") from None


def to_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `config.json` that say how large the model's KV cache is."""
    architecture = metadata.get("general.architecture")
    config: dict[str, Any] = {"model_type": architecture, "dtype": "float16"}
    for field, key in _CONFIG_KEYS.items():
        match metadata.get(f"{architecture}.{key}"):
            case int(value):
                config[field] = value
            case [int(), *_] as by_layer:
                config[field] = max(by_layer)
    if isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        config["vocab_size"] = len(tokens)

    # Hybrid models keep no KV in their recurrent layers, and say which those are in two ways.
    kv_heads = metadata.get(f"{architecture}.attention.head_count_kv")
    period = metadata.get(f"{architecture}.full_attention_interval")
    if isinstance(kv_heads, list):
        config["layer_types"] = ["attention" if n else "linear_attention" for n in kv_heads]
    elif isinstance(period, int) and period > 0:
        config |= {"attn_layer_period": period, "attn_layer_offset": period - 1}
    return config


def file_type(metadata: Mapping[str, Any]) -> str | None:
    """The quantization of most of its tensors, such as "Q4_K_M"."""
    number = metadata.get("general.file_type")
    if isinstance(number, int) and 0 <= number < len(_FILE_TYPES) and _FILE_TYPES[number] != "-":
        return _FILE_TYPES[number]
    return None


class _Reader:
    """Counts come from the file, so each is checked before anything is allocated for it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._bytes_left = _MAX_BYTES
        self._values_left = _MAX_VALUES

    def metadata(self) -> dict[str, Any]:
        if self._stream.read(4) != b"GGUF":
            raise ValueError("it does not begin with the letters GGUF")
        if (version := self._integer(4)) not in (2, 3):
            raise ValueError(f"its version is {version}, and only 2 and 3 (little-endian) are read")
        self._integer(8)  # the number of tensors
        return {self._string(): self._value() for _ in range(self._count())}

    def _value(self) -> Any:
        if (kind := self._integer(4)) == _ARRAY:
            return self._values(self._integer(4), self._count())
        return self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata holds a value of the unknown type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack(self._take(layout.size)))

    def _string(self) -> str:
        return self._take(self._integer(8)).decode(errors="surrogateescape")

    def _count(self) -> int:
        count = self._integer(8)
        self._values_left -= count
        if self._values_left < 0:
            raise ValueError(f"its metadata claims more than {_MAX_VALUES:,} values")
        return count

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise ValueError(f"its metadata claims more than {_MAX_BYTES >> 20} MiB")
        if len(data := self._stream.read(size)) < size:
            raise ValueError("it ends inside its metadata, so get the whole file again")
        return data
