"""An exchange as the messages that Gradio's chat shows."""

from xinf.client.calls import Json
from xinf.web.playground import markup
from xinf.web.playground.conversation import Exchange

_ENDINGS = {"abort": "Stopped", "length": "Cut off at the token limit"}


def show(exchange: Exchange) -> list[Json]:
    question = markup.join(*map(markup.image, exchange.images), markup.text(exchange.question))
    messages: list[Json] = [{"role": "user", "content": question}]
    if exchange.reasoning:
        # Gradio folds a message that has a title and is "done".
        fold = {"title": "Reasoning", "status": "done"}
        thought = markup.join(markup.text(exchange.reasoning))
        messages.append({"role": "assistant", "content": thought, "metadata": fold})
    return [*messages, {"role": "assistant", "content": markup.join(*_reply(exchange))}]


def _reply(exchange: Exchange) -> list[markup.Html]:
    parts = []
    if exchange.answer and exchange.is_chat:
        parts.append(markup.markdown(exchange.answer))
    elif exchange.answer:
        parts.append(markup.continuation(exchange.question, exchange.answer))
    if exchange.error:
        parts.append(markup.problem(exchange.error))
    elif exchange.ending:
        parts.append(_figures(exchange))
    elif not exchange.answer:
        parts.append(markup.waiting("Thinking" if exchange.reasoning else "Waiting for the model"))
    return parts


def _figures(exchange: Exchange) -> markup.Html:
    speed, wait = exchange.tokens_per_second, exchange.first_token_seconds
    tokens = exchange.completion_tokens
    return markup.facts(
        exchange.model,
        "" if speed is None else f"{speed:,.1f} tokens/s",
        "" if wait is None else f"{markup.duration(wait)} to first token",
        "" if tokens is None else markup.count(tokens, "token"),
        _ENDINGS.get(exchange.ending or "", ""),
    )
