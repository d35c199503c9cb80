"""A model's own tokenizer, chat template and stop tokens."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xinf.errors import InvalidRequestError, LaunchError
from xinf.model.llm.generation import Message
from xinf.model.spec import ModelSpec

logger = logging.getLogger(__name__)

_ALWAYS_COUNTED_CHARS = 2**19


class Tokenizer:
    def __init__(self, folder: Path, spec: ModelSpec, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer  # brings torch, so only in a model's process

        unusable = LaunchError(f"{folder} has no usable tokenizer. Add its tokenizer.json.")
        try:
            self._stock: Any = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code, local_files_only=True
            )
            self._fast: Any = self._stock.backend_tokenizer
        except (ValueError, OSError, AttributeError) as error:
            logger.warning("Could not load the tokenizer in %s: %s", folder, error)
            raise unusable from error
        # For some families, transformers makes up an empty tokenizer when the files are missing.
        if not self._fast.encode("a", add_special_tokens=False).ids:
            raise unusable
        self._fast.no_truncation()
        self._fast.no_padding()

        self._name = spec.name
        self._template = spec.chat_template
        self.can_chat = bool(spec.chat_template or self._stock.chat_template)
        eos = {self._stock.eos_token_id} - {None}
        self.stop_token_ids = spec.stop_token_ids | _configured_eos(folder) | eos

    def encode(self, prompt: str | Sequence[Message], context_length: int) -> tuple[int, ...]:
        """The prompt's tokens. Slow for a long prompt, but it releases the GIL."""
        is_text = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        # Tokenizing takes a hundred bytes of memory per character, so a huge text is tried in
        # growing prefixes, and refused as soon as one is far too long.
        size = _ALWAYS_COUNTED_CHARS
        while True:
            # A template writes its own special tokens.
            [encoded] = self._fast.encode_batch_fast([text[:size]], add_special_tokens=is_text)
            if size >= len(text):
                return tuple(encoded.ids)
            if len(encoded) > 2 * context_length:
                raise InvalidRequestError(
                    f"The prompt has {len(encoded)} tokens in the first {size} of its {len(text)} "
                    f"characters, and the context holds {context_length}. Shorten it.",
                    param="prompt" if is_text else "messages",
                    code="context_length_exceeded",
                )
            size *= 2

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._fast.decode(token_ids, skip_special_tokens=True)
        return text

    def _render(self, messages: Sequence[Message]) -> str:
        if not self.can_chat:
            raise InvalidRequestError(
                f"{self._name} has no chat template, so it cannot chat. Use /v1/completions.",
                param="model",
            )
        turns = [
            {"role": m.role, "content": m.content} | ({"name": m.name} if m.name else {})
            for m in messages
        ]
        try:
            # transformers renders in Jinja's immutable sandbox.
            text: str = self._stock.apply_chat_template(
                turns, chat_template=self._template, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                f"The chat template of {self._name} refused these messages: {error}",
                param="messages",
            ) from error
        return text


def _configured_eos(folder: Path) -> set[int]:
    for name in ("generation_config.json", "config.json"):
        if (path := folder / name).exists():
            eos = json.loads(path.read_bytes()).get("eos_token_id")
            if eos is not None:
                return set(eos) if isinstance(eos, list) else {eos}
    return set()
