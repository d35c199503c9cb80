"""From a prompt to its tokens, through the model's own chat template."""

from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Chat
from xinf.model.llm.generation import OutputFormat, Prompt
from xinf.model.llm.parsing import lark
from xinf.model.llm.parsing.reply import Grammar, ReplyPlan
from xinf.model.llm.vocabulary import Vocabulary
from xinf.model.spec import ModelSpec

_ALWAYS_COUNTED_CHARS = 2**19


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, spec: ModelSpec) -> None:
        self.vocabulary = vocabulary
        self._name = spec.name
        self._template = spec.chat_template or vocabulary.chat_templates.get("default")
        self.can_chat = bool(self._template)
        self.stop_token_ids = spec.stop_token_ids | vocabulary.stop_token_ids
        self.abilities = ("generate", "chat") if self.can_chat else ("generate",)

    def prepare(
        self, prompt: Prompt, context_length: int, format: OutputFormat | None = None
    ) -> tuple[tuple[int, ...], ReplyPlan]:
        """The prompt's tokens, and how to constrain and read what follows them."""
        grammar = Grammar(f"start: {lark.shape(format.shape)}", format.param) if format else None
        return self.encode(prompt, context_length), ReplyPlan(grammar=grammar)

    def encode(
        self, prompt: Prompt, context_length: int, add_special_tokens: bool = True
    ) -> tuple[int, ...]:
        """The prompt's tokens. Slow for a long prompt, but it releases the GIL."""
        if isinstance(prompt, tuple):
            return prompt
        is_text = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        # Tokenizing takes a hundred bytes of memory per character, so a huge text is tried in
        # growing prefixes, and refused as soon as one is far too long.
        size = _ALWAYS_COUNTED_CHARS
        while True:
            # A template writes its own special tokens.
            encoded = self.vocabulary.encode(text[:size], is_text and add_special_tokens)
            if size >= len(text):
                return tuple(encoded)
            if len(encoded) > 2 * context_length:
                raise InvalidRequestError(
                    f"The prompt has {len(encoded)} tokens in the first {size} of its {len(text)} "
                    f"characters, and the context holds {context_length}. Shorten it.",
                    param="prompt" if is_text else "messages",
                    code="context_length_exceeded",
                )
            size *= 2

    def _render(self, chat: Chat) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        if not self.can_chat:
            raise InvalidRequestError(
                f"{self._name} has no chat template, so it cannot chat. Use /v1/completions.",
                param="model",
            )
        turns = [
            {"role": m.role, "content": m.content} | ({"name": m.name} if m.name else {})
            for m in chat.messages
        ]
        try:
            # transformers renders in Jinja's immutable sandbox.
            [text], _ = render_jinja_template(
                [turns],
                chat_template=self._template,
                add_generation_prompt=True,
                **self.vocabulary.template_tokens,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                f"The chat template of {self._name} refused these messages: {error}",
                param="messages",
            ) from error
        return str(text)
