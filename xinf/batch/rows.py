"""What one line of a job's input asks for, in either format."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from xinf.errors import InvalidRequestError
from xinf.protocol.batch import ConversationRow, RequestRow, Url
from xinf.protocol.body import Body, explain
from xinf.protocol.openai import ChatRequest, CompletionRequest
from xinf.protocol.retrieval import EmbeddingRequest

Json = dict[str, Any]
B = TypeVar("B", bound=Body)

CHAT: Url = "/v1/chat/completions"
EMBEDDINGS: Url = "/v1/embeddings"
_BODIES: dict[Url, type[Body]] = {
    CHAT: ChatRequest,
    "/v1/completions": CompletionRequest,
    EMBEDDINGS: EmbeddingRequest,
}
_SUBJECTS: dict[Url, str] = {CHAT: "messages", "/v1/completions": "prompt", EMBEDDINGS: "input"}


@dataclass(frozen=True, slots=True)
class Row:
    id: str | int | None  # `None` until one is derived from `content`
    url: Url
    body: Json  # with the job's defaults filled in
    conversation: Json | None  # its fields other than the messages. `None` in OpenAI's format
    content: str  # a hash of the row as it was written, less its id

    @property
    def model(self) -> str:
        """With its adapter, whichever way the row names that."""
        model, adapter = str(self.body["model"]), self.body.get("lora_name")
        return f"{model}:{adapter}" if adapter and not model.endswith(f":{adapter}") else model

    @property
    def id_field(self) -> str:
        return "custom_id" if self.conversation is None else "conversation_id"

    def key(self, identity: str) -> str:
        """What its result is found by. Stored results depend on this never changing."""
        return digest([identity, self.id, self.url, _ordered(self.body), self.conversation])


class BadDefaultError(InvalidRequestError):
    """No line is to blame."""


@dataclass(slots=True)
class RowReader:
    """`defaults` are request fields for rows that lack them. `endpoint` is an OpenAI batch's."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    endpoint: Url | None = None
    _used: set[str] = field(default_factory=set)

    def read(self, line: str) -> Row:
        data = _parse(line)
        if "messages" in data and self.endpoint is None:
            return self._conversation(_validated(ConversationRow, data))
        if "body" in data or "custom_id" in data:
            return self._request(_validated(RequestRow, data))
        needs = (
            "custom_id and body" if self.endpoint else "messages, or OpenAI's custom_id and body"
        )
        raise InvalidRequestError(f"a row needs {needs}. This has {', '.join(data):.200}.")

    def refuse_unused_defaults(self) -> None:
        for name in sorted(self.defaults.keys() - self._used):
            problem = (
                "every row names another, and a row's own holds. Leave out --model, or body.model"
                if name == "model"
                else "no row's request has such a field. Leave it out"
            )
            raise InvalidRequestError(f"{name:.80}: {problem}.", param=name)

    def _conversation(self, row: ConversationRow) -> Row:
        own = _ordered({"messages": row.messages, "tools": row.tools})
        body = self._completed(CHAT, own, "") | {"messages": row.messages}  # as they were written
        if body.get("n", 1) != 1:
            raise BadDefaultError(
                "n: a conversation takes one reply. Repeat its row, or use OpenAI's rows.",
                param="n",
            )
        rest = _ordered({"tools": row.tools, "metadata": row.metadata})
        return Row(row.conversation_id, CHAT, body, rest, digest([own, rest]))

    def _request(self, row: RequestRow) -> Row:
        own = _ordered(row.body)
        implied = (url for url, subject in _SUBJECTS.items() if subject in own)
        if (url := row.url or self.endpoint or next(implied, None)) is None:
            raise InvalidRequestError(
                "body: it needs messages, a prompt or an input.", param="body"
            )
        if self.endpoint not in (None, url):
            problem = f"url: this is {url}, and the batch's endpoint is {self.endpoint}."
            raise InvalidRequestError(problem, param="url", code="mismatched_endpoint")
        if self.endpoint and row.custom_id is None:
            raise InvalidRequestError("custom_id: field required.", param="custom_id")
        body = self._completed(url, own, "body.")
        return Row(row.custom_id, url, body, None, digest([url, own]))

    def _completed(self, url: Url, own: Json, prefix: str) -> Json:
        kind = _BODIES[url]
        offered = {name: self.defaults[name] for name in self.defaults if name in kind.model_fields}
        taken, body = offered.keys() - own.keys(), offered | own
        self._used.update(
            name for name in offered if name != "model" or body[name] == offered[name]
        )
        if "model" not in body and self.endpoint is None:
            raise InvalidRequestError("it names no model. Give the job one, with --model.")
        try:
            _validated(kind, body)
            if body.get("stream"):
                raise InvalidRequestError("stream: a batch cannot stream.", param="stream")
        except InvalidRequestError as error:
            param = error.param or ""
            if param.partition(".")[0].partition("[")[0] in taken:
                raise BadDefaultError(error.message, param=param, code=error.code) from None
            prefix = prefix if param else ""
            raise InvalidRequestError(
                prefix + error.message, param=prefix + param or None, code=error.code
            ) from None
        return body


def digest(value: object) -> str:
    try:
        text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        raise InvalidRequestError("numbers should be finite.") from None
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _parse(line: str) -> Json:
    try:
        data = from_json(line.encode(), allow_inf_nan=False)
    except UnicodeEncodeError:
        problem = "it is not UTF-8 or UTF-16 text. Save the file as UTF-8."
    except ValueError as error:
        cause = str(error).replace(" at line 1 column", " at column")
        problem = f"not valid JSON: {cause}. Each line should be one whole JSON object."
    else:
        if isinstance(data, dict) and data:
            return data
        problem = "each line should be one JSON object with a row's fields, and no list around it."
    raise InvalidRequestError(problem, code="invalid_json_line")


def _validated(kind: type[B], data: Json) -> B:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise explain(error.errors()[0]) from None


def _ordered(fields: Json) -> Json:
    """Neither nulls nor the order of fields mean anything here. Deeper, in a schema, they do."""
    ordered = {name: fields[name] for name in sorted(fields) if fields[name] is not None}
    if isinstance(messages := ordered.get("messages"), list):
        ordered["messages"] = [
            dict(sorted(each.items())) if isinstance(each, dict) else each for each in messages
        ]
    return ordered
