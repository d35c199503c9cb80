"""Each API call as data: what to send, and how to read the answer.

Nothing here does I/O, so the same calls serve any transport, blocking or not.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from xinf.errors import InvalidRequestError, XinfError, error_from_response

Json = dict[str, Any]
T = TypeVar("T")

REPLY_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    path: str
    read: Callable[[Any], T]
    body: Json | None = None
    timeout_s: float | None = REPLY_TIMEOUT_S  # `None` where loading or generating sets the pace

    @property
    def is_streamed(self) -> bool:
        return bool(self.body and self.body.get("stream"))

    def content(self) -> bytes | None:
        try:
            return None if self.body is None else json.dumps(self.body, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"The request cannot be sent as JSON: {error}.") from error

    def result(self, status: int, content: bytes) -> T:
        """The value of a whole reply, or the server's error raised as its own type."""
        try:
            if status == 200:
                return self.read(json.loads(content))
            raise error_from_response(status, json.loads(content))
        except (ValueError, KeyError, TypeError):
            raise _not_ours(status, content) from None


class EventReader:
    """Reads the lines of a stream of server-sent events. A whole stream ends with `done` set."""

    def __init__(self) -> None:
        self.done = False

    def read(self, line: bytes) -> Json | None:
        """The chunk on this line, if it holds one. An error event is raised."""
        field, _, data = line.partition(b":")
        if field != b"data":
            return None
        if data.strip() == b"[DONE]":
            self.done = True
            return None
        try:
            chunk = dict(json.loads(data))
        except (ValueError, TypeError):
            raise _not_ours(200, line) from None
        if "error" in chunk:
            raise error_from_response(500, chunk)
        return chunk


def launch_model(fields: Mapping[str, Any], wait_ready: bool) -> Call[str]:
    path = "/v1/models" if wait_ready else "/v1/models?wait_ready=false"
    return Call("POST", path, itemgetter("model_uid"), _given(fields), timeout_s=None)


def plan_launch(fields: Mapping[str, Any]) -> Call[Json]:
    return Call("POST", "/v1/models?dry_run=true", dict, _given(fields), timeout_s=None)


def scale_model(model_uid: str, replica: int, wait_ready: bool) -> Call[None]:
    path = f"{_model_path(model_uid)}/scale{'' if wait_ready else '?wait_ready=false'}"
    return Call("POST", path, lambda _: None, {"replica": replica}, timeout_s=None)


def list_models() -> Call[dict[str, Json]]:
    return Call("GET", "/v1/models", lambda reply: {model["id"]: model for model in reply["data"]})


def describe_model(model_uid: str) -> Call[Json]:
    return Call("GET", _model_path(model_uid), dict)


def get_launch_model_progress(model_uid: str) -> Call[Json]:
    return Call("GET", f"{_model_path(model_uid)}/progress", dict)


def cancel_launch_model(model_uid: str) -> Call[None]:
    return Call("POST", f"{_model_path(model_uid)}/cancel", lambda _: None)


def terminate_model(model_uid: str) -> Call[None]:
    return Call("DELETE", _model_path(model_uid), lambda _: None)


def abort_request(model_uid: str, request_id: str) -> Call[Json]:
    return Call("POST", f"{_model_path(model_uid)}/requests/{_segment(request_id)}/abort", dict)


def get_workers_info() -> Call[list[Json]]:
    return Call("GET", "/v1/workers", list)


def register_model(model_type: str, model: str, persist: bool) -> Call[None]:
    body = {"model": model, "persist": persist}
    return Call("POST", _registrations_path(model_type), lambda _: None, body)


def unregister_model(model_type: str, model_name: str) -> Call[None]:
    return Call("DELETE", _registrations_path(model_type, model_name), lambda _: None)


def list_model_registrations(model_type: str, detailed: bool) -> Call[list[Json]]:
    return Call("GET", f"{_registrations_path(model_type)}?detailed={detailed}", list)


def get_model_registration(model_type: str, model_name: str) -> Call[Json]:
    return Call("GET", _registrations_path(model_type, model_name), dict)


def get_model_logs(model_uid: str, lines: int) -> Call[dict[str, str]]:
    return Call("GET", f"{_model_path(model_uid)}/logs?lines={lines}", dict)


def create_key(name: str, role: str) -> Call[Json]:
    return Call("POST", "/v1/keys", dict, {"name": name, "role": role})


def list_keys() -> Call[list[Json]]:
    return Call("GET", "/v1/keys", list)


def revoke_key(name: str) -> Call[None]:
    return Call("DELETE", f"/v1/keys/{_segment(name)}", lambda _: None)


def generate(model_uid: str, prompt: str, config: Mapping[str, Any] | None) -> Call[Json]:
    body = {**(config or {}), "model": model_uid, "prompt": prompt}
    return Call("POST", "/v1/completions", dict, body, timeout_s=None)


def chat(
    model_uid: str,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    enable_thinking: bool | None,
    config: Mapping[str, Any] | None,
) -> Call[Json]:
    body = {**(config or {}), **_given({"model": model_uid, "messages": messages, "tools": tools})}
    if enable_thinking is not None:
        template_kwargs = body.get("chat_template_kwargs") or {}
        body["chat_template_kwargs"] = {**template_kwargs, "enable_thinking": enable_thinking}
    return Call("POST", "/v1/chat/completions", dict, body, timeout_s=None)


def _given(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _model_path(model_uid: str) -> str:
    return f"/v1/models/{_segment(model_uid)}"


def _registrations_path(*names: str) -> str:
    return "/".join(["/v1/model_registrations", *map(_segment, names)])


def _segment(name: str) -> str:
    if not name.strip("."):  # URL normalisation would turn these into another route
        raise InvalidRequestError(f"{name!r} is not the name of a model or a request.")
    return quote(name, safe="", errors="replace")


def _not_ours(status: int, content: bytes) -> XinfError:
    start = " ".join(content[:120].decode(errors="replace").split())
    message = (
        f"The answer is not an xinf server's (status {status}: {start!r}). Check the endpoint."
    )
    return error_from_response(status, message)
