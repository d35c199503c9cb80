"""Compiles grammars with llguidance, into constraints that any engine can enforce."""

import re
import threading
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from xinf.errors import InvalidRequestError, XinfError
from xinf.model.llm.grammar_trial import why_unsafe
from xinf.model.llm.parsing.reply import Grammar
from xinf.model.llm.spelling import Spelling
from xinf.model.llm.vocabulary import Vocabulary

MAX_GRAMMAR_CHARS = 2**20
_HARMLESS_CHARS = 2**13  # too few to nest deeply or to compile for long
_MAX_ERROR_CHARS = 400
_SPECIAL = b"\xff"  # what llguidance knows a special token by, since no UTF-8 holds this byte
_LIMITS = LLParserLimits(verbose_errors=False)  # its defaults bound the work of every call


@dataclass(frozen=True, slots=True)
class GrammarConstraint:
    """One choice's place in a grammar. One thread at a time may use it."""

    lark: str
    param: str
    _matcher: LLMatcher

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self.lark, self.param, self._matcher.deep_copy())

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # which the mask would pass off as the grammar's end
            raise XinfError(_complaint(self._matcher))
        return mask

    def accept(self, token_id: int) -> None:
        if not self._matcher.consume_token(token_id):
            raise XinfError(_complaint(self._matcher))


class GrammarCompiler:
    """Slow, so for threads other than the event loop's. llguidance releases the GIL."""

    def __init__(
        self, vocabulary: Vocabulary, spelling: Spelling, stop_token_ids: frozenset[int]
    ) -> None:
        self._vocabulary = vocabulary
        self._spelling = spelling
        self._stop_token_ids = stop_token_ids
        self._tokens: _Tokens | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> GrammarConstraint:
        def refusal(reason: str) -> InvalidRequestError:
            message = f"{grammar.param} cannot be enforced: {reason}"
            return InvalidRequestError(message, param=grammar.param)

        if len(grammar.lark) > MAX_GRAMMAR_CHARS:
            raise refusal(
                f"its grammar has {len(grammar.lark)} characters, and the limit is "
                f"{MAX_GRAMMAR_CHARS}. Simplify it."
            )
        if not self._stop_token_ids:
            raise refusal("this model has no stop token to end on. Register it with one.")
        tokenizer = self._tokenizer()
        is_large = len(grammar.lark) > _HARMLESS_CHARS
        if is_large and (danger := why_unsafe(grammar.lark, tokenizer.vocab_size)):
            raise refusal(f"{danger}. Simplify it.")
        source = LLMatcher.grammar_from_lark(grammar.lark)
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise refusal(_complaint(matcher))
        return GrammarConstraint(grammar.lark, grammar.param, matcher)

    def _tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokens is None:
                self._tokens = _Tokens(self._vocabulary, self._spelling, self._stop_token_ids)
            return self._tokens.tokenizer


class _Tokens:
    """A vocabulary in the shape that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(
        self, vocabulary: Vocabulary, spelling: Spelling, stop_token_ids: frozenset[int]
    ) -> None:
        self._encode = vocabulary.encode
        self.tokens = [
            _SPECIAL + piece if token_id in spelling.special else piece
            for token_id, piece in enumerate(spelling.pieces())
        ]
        stops = sorted(stop_token_ids)
        self.eos_token_id = stops[0]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=stops)

    def __call__(self, text: str) -> list[int]:
        """The tokens that the model is held to where a grammar leaves only this text.

        They must spell it exactly. Encoding may add a space at the start, normalize, or take a
        user's text for a special token.
        """
        wanted = text.encode()
        for lead in ("", "\n"):  # behind a line break, no space is added
            token_ids = self._encode(lead + text, False)
            pieces = [self.tokens[i] if i < len(self.tokens) else _SPECIAL for i in token_ids]
            start, excess = 0, sum(map(len, pieces)) - len(wanted)
            while excess > 0:
                start, excess = start + 1, excess - len(pieces[start])
            if b"".join(pieces[start:]) == wanted:
                return list(token_ids[start:])
        return self.tokenizer.greedy_tokenize(text)


def _complaint(matcher: LLMatcher) -> str:
    """llguidance's error, without the places and lines of a grammar that the user never saw."""
    first, *rest = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error()).splitlines() or [""]
    if first == "NoExtensionBias":
        return "no text can satisfy it."
    if re.search(r"limits\.|lexer configuration", first):  # which the user cannot raise
        return "it is too complex. Simplify it."
    of_regex = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    reason = f"invalid regex: {of_regex[0]}" if of_regex else first
    return f"{reason[:_MAX_ERROR_CHARS]}."
