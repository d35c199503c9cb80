"""The vocabulary of a model in transformers' format."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xinf.errors import LaunchError

logger = logging.getLogger(__name__)


class StockVocabulary:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        # These bring torch, so only in a model's process.
        from transformers import AutoTokenizer, PreTrainedTokenizerBase

        unusable = LaunchError(f"{folder} has no usable tokenizer. Add its tokenizer.json.")
        try:
            stock: Any = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code, local_files_only=True
            )
            self._fast: Any = stock.backend_tokenizer
        except (ValueError, OSError, AttributeError) as error:
            logger.warning("Could not load the tokenizer in %s: %s", folder, error)
            raise unusable from error
        # For some families, transformers makes up an empty tokenizer when the files are missing.
        if not self._fast.encode("a", add_special_tokens=False).ids:
            raise unusable
        self._fast.no_truncation()
        self._fast.no_padding()

        self._stock = stock
        usual = PreTrainedTokenizerBase.apply_chat_template
        self.has_own_renderer = type(stock).apply_chat_template is not usual

        templates = stock.chat_template or {}
        added = self._fast.get_added_tokens_decoder()
        self.chat_templates: Mapping[str, str] = (
            {"default": templates} if isinstance(templates, str) else templates
        )
        self.template_tokens: Mapping[str, str] = stock.special_tokens_map
        self.special_tokens: Mapping[str, int] = {
            token.content: token_id for token_id, token in added.items() if token.special
        }
        self.stop_token_ids = frozenset(_configured_eos(folder) | {stock.eos_token_id} - {None})

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        # Unlike `encode`, this releases the GIL.
        [encoded] = self._fast.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoded.ids
        return token_ids

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._fast.decode(token_ids, skip_special_tokens=True)
        return text

    def render_chat(self, turns: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
        return str(self._stock.apply_chat_template(turns, **options, tokenize=False))

    def pieces(self) -> Sequence[bytes]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        names: dict[str, int] = self._fast.get_vocab()
        steps = self._fast.decoder.__getstate__() if self._fast.decoder else b""
        if b'"ByteLevel"' in steps:
            byte_of = {char: bytes([byte]) for byte, char in bytes_to_unicode().items()}
            known = {
                token_id: b"".join(byte_of.get(char) or char.encode() for char in name)
                for name, token_id in names.items()
            }
        else:
            known = self._as_decoded(list(names.values()))
        if b'"ByteFallback"' in steps:
            raw = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
            known |= {names[name]: byte for name, byte in raw.items() if name in names}
        for token_id, token in self._fast.get_added_tokens_decoder().items():
            if token.special or b'"ByteLevel"' in steps:
                known[token_id] = token.content.encode()
        return [known.get(token_id, b"") for token_id in range(max(known) + 1)]

    def _as_decoded(self, token_ids: list[int]) -> dict[int, bytes]:
        """Each is decoded behind another token, since a text's first loses its space."""
        before = list(self.encode("a", add_special_tokens=False))
        skipped = len(self._fast.decode(before, skip_special_tokens=False))
        pairs = [[*before, token_id] for token_id in token_ids]
        texts = self._fast.decode_batch(pairs, skip_special_tokens=False)
        return {n: text[skipped:].encode() for n, text in zip(token_ids, texts, strict=True)}


def _configured_eos(folder: Path) -> set[int]:
    for name in ("generation_config.json", "config.json"):
        if (path := folder / name).exists():
            eos = json.loads(path.read_bytes()).get("eos_token_id")
            if eos is not None:
                return set(eos) if isinstance(eos, list) else {eos}
    return set()
