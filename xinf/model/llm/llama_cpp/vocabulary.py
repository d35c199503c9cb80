"""The vocabulary inside a GGUF file. llama.cpp itself encodes, as only it knows every splitter."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx2

from xinf.errors import LaunchError, UnavailableError
from xinf.model.gguf import read_metadata
from xinf.model.llm.outside.child import Child

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # the types of tokens
_TEMPLATE_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_MARKS_SPACES = ("llama", "t5", "gemma4")  # the kinds of tokenizer that write a space as U+2581

# Byte-level BPE writes each byte as a visible character: itself, or else the next from U+0100.
_HIDDEN_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = {0x100 + rank: byte for rank, byte in enumerate(_HIDDEN_BYTES)}


class GgufVocabulary:
    def __init__(self, path: Path, child: Child) -> None:
        metadata = read_metadata(path)
        kind = metadata.get("tokenizer.ggml.model")
        if kind not in ("gpt2", "plamo2", *_MARKS_SPACES):
            raise LaunchError(f"{path} has a tokenizer of the kind {kind!r}, which is not read.")
        texts: list[str] = metadata["tokenizer.ggml.tokens"]
        types = metadata.get("tokenizer.ggml.token_type") or [_NORMAL] * len(texts)
        self._child = child
        self._pieces = [_piece(kind, *token) for token in zip(texts, types, strict=True)]
        self._adds_space = metadata.get("tokenizer.ggml.add_space_prefix", kind == "llama")

        self.stop_token_ids = _end_tokens(child)
        self.special_tokens: Mapping[str, int] = {
            text: token_id
            for token_id, text in enumerate(texts)
            if types[token_id] in (_UNKNOWN, _CONTROL, _UNUSED) or token_id in self.stop_token_ids
        }
        self.visible = list(self._pieces)  # what each token adds to a text
        for token_id in self.special_tokens.values():
            self.visible[token_id] = b""
        self.chat_templates = _chat_templates(metadata)
        self.template_tokens: Mapping[str, str] = {
            f"{name}_token": texts[token_id]
            for name, key in _TEMPLATE_TOKENS.items()
            if 0 <= (token_id := metadata.get(f"tokenizer.ggml.{key}_token_id", -1)) < len(texts)
        }

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        body = {"content": text, "add_special": add_special_tokens, "parse_special": True}
        try:
            token_ids: list[int] = self._child.call("/tokenize", body)["tokens"]
        except httpx2.TransportError as error:
            raise UnavailableError("llama.cpp did not answer. The model is restarting.") from error
        return token_ids

    def decode(self, token_ids: list[int]) -> str:
        text = b"".join([self.visible[token_id] for token_id in token_ids]).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def pieces(self) -> Sequence[bytes]:
        return self._pieces


def _piece(kind: str, text: str, token_type: int) -> bytes:
    if token_type == _BYTE and (byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", text)):
        return bytes.fromhex(byte[1])
    if token_type == _NORMAL and kind == "gpt2":
        latin_1 = text.translate(_TO_LATIN_1)
        if max(latin_1, default="") <= "\xff":
            return latin_1.encode("latin-1")
    if token_type == _NORMAL and kind in _MARKS_SPACES:
        text = text.replace("\u2581", " ")
    return text.encode(errors="surrogateescape")


def _end_tokens(child: Child) -> frozenset[int]:
    """llama.cpp adds to the file's own by their names. Asked to ban them, it tells which."""
    body = {"prompt": [0], "n_predict": 1, "ignore_eos": True, "cache_prompt": False}
    banned = child.call("/completion", body)["generation_settings"]["logit_bias"]
    return frozenset(each["token"] for each in banned)


def _chat_templates(metadata: Mapping[str, Any]) -> Mapping[str, str]:
    prefix = "tokenizer.chat_template"
    return {
        key.removeprefix(prefix).lstrip(".") or "default": template
        for key, template in metadata.items()
        if key.startswith(prefix) and isinstance(template, str)
    }
