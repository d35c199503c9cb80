"""One concrete model: where its files are, and what the catalog adds to them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from xinf.protocol.management import ModelType

Hub = Literal["huggingface", "modelscope", "openmind_hub"]

GGUF = "ggufv2"  # the format's name in Xinference


@dataclass(frozen=True, slots=True)
class HubRepo:
    id: str
    revision: str | None = None
    hub: Hub = "huggingface"
    # Which of its GGUF files: a quantization, a file's name, or "auto" for the usual choice.
    # Without this, GGUF is taken only from a repository that has no other weights.
    gguf: str | None = None
    with_code: bool = False  # its Python files too, for a launch that trusts them


@dataclass(frozen=True, slots=True)
class ModelSpec:
    name: str
    source: HubRepo | Path  # a path is a folder, or a GGUF file (the first, if it is in parts)
    format: str = "pytorch"
    quantization: str = "none"
    enable_thinking: bool | None = None  # the launch's choice, for requests that make none
    kind: ModelType | None = "LLM"  # `None` until its files have said

    # The rest is known only for a model from the catalog.
    family: str | None = None
    size_in_billions: int | str | None = None
    context_length: int | None = None  # a registered family's limit, for launches that set none
    languages: tuple[str, ...] = ()
    chat_template: str | None = None  # in place of the tokenizer's own
    stop: tuple[str, ...] = ()  # strings that end a chat turn
    stop_token_ids: frozenset[int] = frozenset()
    reasoning_tags: tuple[str, str] | None = None  # in place of those that the template shows
    tool_parser: str | None = None  # the same for the way it writes tool calls
