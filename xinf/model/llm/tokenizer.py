"""From a prompt to its tokens, through the model's own chat template, and a plan for its reply."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from xinf.engine.vision import ImageSpan, Vision
from xinf.errors import InvalidRequestError
from xinf.model.llm import reasoning
from xinf.model.llm.chat import Chat, Tool
from xinf.model.llm.generation import OutputFormat, Prompt
from xinf.model.llm.images.decoding import decode
from xinf.model.llm.parsing.format import NAME, Expected, choose_format
from xinf.model.llm.parsing.formats.hermes import Hermes
from xinf.model.llm.parsing.lark import Lark, MarkerToken
from xinf.model.llm.parsing.parser import FormatParser
from xinf.model.llm.parsing.reply import Grammar, ReplyPlan, Shortcut
from xinf.model.llm.template import RESERVED_VARIABLES, ChatTemplate
from xinf.model.llm.vocabulary import Vocabulary
from xinf.model.spec import ModelSpec

_ALWAYS_COUNTED_CHARS = 2**19
_MAX_NAME_CHARS = 256


@dataclass(frozen=True, slots=True)
class Prepared:
    """A prompt as an engine takes it, and how to constrain and read what follows it."""

    tokens: tuple[int, ...]
    plan: ReplyPlan
    images: tuple[ImageSpan, ...] = ()


class Tokenizer:
    """Its methods are slow for a long prompt, but release the GIL. Any thread may call them."""

    def __init__(
        self, vocabulary: Vocabulary, spec: ModelSpec, vision: Vision | None = None
    ) -> None:
        self.vocabulary = vocabulary
        self._vision = vision
        self._spec = spec
        preferred = spec.chat_template or (vision.chat_template if vision else None)
        templates = {"default": preferred} if preferred else dict(vocabulary.chat_templates)
        plain = templates.get("default", "")
        for_tools = templates.get("tool_use", plain)
        own_format = choose_format(for_tools, spec.tool_parser)
        self._format = own_format or Hermes(for_tools)
        self._tags = (
            self._format.reasoning_tags or spec.reasoning_tags or reasoning.find_tags(plain)
        )
        markers = (*self._format.markers, *(self._tags or ()))
        self._marker_tokens = {m: token for m in markers if (token := self._token_for(m))}

        self.can_chat = bool(plain)
        self.abilities: tuple[str, ...] = ("generate",)
        if self.can_chat:
            self.abilities += ("chat", "tools", "reasoning") if self._tags else ("chat", "tools")
            self.abilities += ("vision",) if vision else ()
            probe = partial(
                ChatTemplate,
                vocabulary=vocabulary,
                format=self._format,
                is_own_format=own_format is not None,
                placeholder=vision.placeholder if vision else None,
            )
            self._template = probe(plain)
            has_second = own_format and for_tools != plain
            self._tool_template = probe(for_tools) if has_second else self._template

        specials = vocabulary.special_tokens
        ends_of_calls = {specials[text] for text in self._format.stop_tokens if text in specials}
        self.stop_token_ids = spec.stop_token_ids | vocabulary.stop_token_ids | ends_of_calls

    def prepare(
        self,
        prompt: Prompt,
        context_length: int,
        format: OutputFormat | None = None,
        has_budget: bool = False,
    ) -> Prepared:
        if isinstance(prompt, Chat):
            text = self.render(prompt)
            plan = self._plan(self._expect(prompt, text, format), format, has_budget)
            tokens, images = self._tokenize_chat(prompt, text, context_length)
            return Prepared(tokens, plan, images)
        tokens = self.encode(prompt, context_length)
        if format is None:
            return Prepared(tokens, ReplyPlan())
        lark = Lark({}, format.param)
        return Prepared(tokens, ReplyPlan(grammar=lark.finish(lark.shape(format.shape))))

    def encode(
        self, prompt: Prompt, context_length: int, add_special_tokens: bool = True
    ) -> tuple[int, ...]:
        """`add_special_tokens` is for text: a template writes its own."""
        if isinstance(prompt, Chat):
            return self._tokenize_chat(prompt, self.render(prompt), context_length)[0]
        if isinstance(prompt, str):
            return self._tokenize(prompt, context_length, "prompt", add_special_tokens)
        return prompt

    def render(self, chat: Chat) -> str:
        self._check(chat)
        variables = dict(chat.template_variables)
        if (thinks := reasoning.is_wanted(variables)) is None:
            thinks = self._spec.enable_thinking
        if thinks is not None:
            variables = dict.fromkeys(reasoning.SWITCHES, thinks) | variables
        # A model that is shown tools writes calls, so "none" hides them.
        tools = () if chat.tool_choice == "none" else chat.tools
        template = self._tool_template if tools else self._template
        try:
            text = template.render(replace(chat, tools=tools, template_variables=variables))
        except Exception as error:
            raise InvalidRequestError(
                f"The chat template of {self._spec.name} refused these messages: {error}",
                param="messages",
            ) from error
        if self._tags and thinks is False and chat.opens_reply and not template.switches_reasoning:
            return reasoning.skip(text, chat, self._tags, padded=not self._format.reasoning_tags)
        return text

    def _check(self, chat: Chat) -> None:
        if not self.can_chat:
            raise InvalidRequestError(
                f"{self._spec.name} has no chat template, so it cannot chat. Use /v1/completions.",
                param="model",
            )
        reserved = RESERVED_VARIABLES | self.vocabulary.template_tokens.keys()
        if taken := sorted(reserved & chat.template_variables.keys()):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {taken[0]}, which the server gives the template.",
                param="chat_template_kwargs",
            )
        if not isinstance(chat.template_variables.get("enable_thinking", False), bool):
            raise InvalidRequestError(
                "enable_thinking must be true or false.", param="chat_template_kwargs"
            )
        _check_tools(chat)

    def _expect(self, chat: Chat, prompt: str, format: OutputFormat | None) -> Expected:
        stage = reasoning.stage(prompt, chat, self._tags) if self._tags else "over"
        start: Literal["turn", "reasoning", "answer"] = "turn"
        if stage == "open":
            start = "reasoning"
        elif chat.continue_final_message:
            start = "answer"
        if format and start == "answer" and chat.messages[-1].content:
            raise InvalidRequestError(
                f"{format.param} shapes a whole answer, so it cannot apply to one that the last "
                "message has begun. Leave out one of the two.",
                param=format.param,
            )
        choice = chat.tool_choice
        is_named = isinstance(choice, Tool)
        return Expected(
            tools=(choice,) if isinstance(choice, Tool) else () if choice == "none" else chat.tools,
            must_call=is_named or choice == "required",
            parallel=chat.parallel_tool_calls and not is_named,
            shape=format.shape if format else None,
            tags=None if stage == "over" else self._tags,
            start=start,
        )

    def _plan(self, expected: Expected, format: OutputFormat | None, has_budget: bool) -> ReplyPlan:
        param = format.param if format and not expected.must_call else "tools"
        grammar = self._grammar(expected, param)
        reads_calls = expected.tools or self._format.reasoning_tags
        if not reads_calls and not expected.tags:
            return ReplyPlan(grammar=grammar)
        wanted = (*(self._format.markers if reads_calls else ()), *(expected.tags or ()))
        visible = {
            token.id: marker
            for marker, token in self._marker_tokens.items()
            if token.is_special and marker in wanted
        }
        shortcut = None
        if has_budget and expected.tags:
            end = expected.tags[1]
            closing = end if self._format.reasoning_tags else f"\n{end}\n\n"
            shortcut = Shortcut(
                tuple(self.vocabulary.encode(closing, add_special_tokens=False)),
                self._grammar(replace(expected, tags=None, start="turn"), param),
            )
        return ReplyPlan(partial(FormatParser, self._format, expected), visible, grammar, shortcut)

    def _grammar(self, expected: Expected, param: str) -> Grammar | None:
        if not expected.is_constrained:
            return None
        lark = Lark(self._marker_tokens, param)
        return lark.finish(self._format.grammar(lark, expected))

    def _token_for(self, marker: str) -> MarkerToken | None:
        if marker in self.vocabulary.special_tokens:
            return MarkerToken(self.vocabulary.special_tokens[marker], is_special=True)
        token_ids = list(self.vocabulary.encode(marker, add_special_tokens=False))
        if len(token_ids) == 1 and self.vocabulary.decode(token_ids) == marker:
            return MarkerToken(token_ids[0], is_special=False)
        return None

    def _tokenize_chat(
        self, chat: Chat, text: str, context_length: int
    ) -> tuple[tuple[int, ...], tuple[ImageSpan, ...]]:
        tokens = self._tokenize(text, context_length, "messages")  # with images, for its refusal
        if not (images := chat.images):
            return tokens, ()
        assert self._vision is not None
        details = (image.detail for image in images)
        return self._vision.tokenize(text, list(zip(decode(images), details, strict=True)))

    def _tokenize(
        self, text: str, context_length: int, param: str, add_special_tokens: bool = False
    ) -> tuple[int, ...]:
        # Tokenizing takes a hundred bytes of memory per character, so a huge text is tried in
        # growing prefixes, and refused as soon as one is far too long.
        size = _ALWAYS_COUNTED_CHARS
        while True:
            encoded = self.vocabulary.encode(text[:size], add_special_tokens)
            if size >= len(text):
                return tuple(encoded)
            if len(encoded) > 2 * context_length:
                raise InvalidRequestError(
                    f"The prompt has {len(encoded)} tokens in the first {size} of its {len(text)} "
                    f"characters, and the context holds {context_length}. Shorten it.",
                    param=param,
                    code="context_length_exceeded",
                )
            size *= 2


def _check_tools(chat: Chat) -> None:
    names: set[str] = set()
    for tool in chat.tools:
        if not (0 < len(tool.name) <= _MAX_NAME_CHARS and NAME.fullmatch(tool.name)):
            raise InvalidRequestError(
                f"{tool.name[:_MAX_NAME_CHARS]!r} cannot name a tool. Use 1 to {_MAX_NAME_CHARS} "
                "characters, without spaces, quotes, backslashes or brackets.",
                param="tools",
            )
        if tool.name in names:
            raise InvalidRequestError(f"Two tools are named {tool.name}.", param="tools")
        if tool.parameters.get("type", "object") != "object":
            raise InvalidRequestError(
                f'The parameters of {tool.name} must have the type "object".', param="tools"
            )
        names.add(tool.name)
    choice = chat.tool_choice
    if (choice == "required" and not names) or (
        isinstance(choice, Tool) and choice.name not in names
    ):
        raise InvalidRequestError(
            "tool_choice asks for a call, but tools does not list such a tool.", param="tool_choice"
        )
