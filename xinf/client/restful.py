"""The blocking client: each method hands one of `calls` to the transport."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from xinf import settings
from xinf.client import calls
from xinf.client.calls import Json
from xinf.client.endpoint import Endpoint
from xinf.client.transport import Transport


class RESTfulClient:
    """Launches, lists and ends the models of one server. Every failure is an `XinfError`.

    `base_url` defaults to `XINF_ENDPOINT`, then to the local server; `api_key` to `XINF_API_KEY`.
    """

    def __init__(self, base_url: str | None = None, api_key: str | None = None) -> None:
        endpoint = Endpoint.parse(base_url)
        self.base_url = endpoint.url
        self._transport = Transport(endpoint, api_key or settings.api_key())

    def launch_model(
        self,
        /,
        model_name: str,
        model_type: str | None = None,
        model_engine: str | None = None,
        model_uid: str | None = None,
        model_size_in_billions: float | str | None = None,
        model_format: str | None = None,
        quantization: str | None = None,
        *,
        wait_ready: bool = True,
        **options: Any,
    ) -> str:
        """Launch a catalog name, a hub id or a folder on the server, and return its uid.

        `options` are further launch fields, such as `replica`, `gpu_idx` and `idle_timeout`, and
        engine options.
        """
        fields = {
            "model_name": model_name,
            "model_type": model_type,
            "model_engine": model_engine,
            "model_uid": model_uid,
            "model_size_in_billions": model_size_in_billions,
            "model_format": model_format,
            "quantization": quantization,
        }
        return self._transport.send(calls.launch_model(fields | options, wait_ready))

    def plan_launch(self, /, model_name: str, **fields: Any) -> Json:
        """Where `launch_model` would put the `replicas`, and whom it `evicts`. Starts nothing."""
        return self._transport.send(calls.plan_launch({"model_name": model_name} | fields))

    def scale_model(self, model_uid: str, replica: int, wait_ready: bool = True) -> None:
        """Change the number of replicas while the model serves."""
        self._transport.send(calls.scale_model(model_uid, replica, wait_ready))

    def get_launch_model_progress(self, model_uid: str) -> Json:
        """The launch's `stage`, `progress` from 0 to 1, bytes downloaded, and `error` if any."""
        return self._transport.send(calls.get_launch_model_progress(model_uid))

    def cancel_launch_model(self, model_uid: str) -> None:
        """Stop a launch that has not finished, and free its uid."""
        self._transport.send(calls.cancel_launch_model(model_uid))

    def list_models(self) -> dict[str, Json]:
        """The description of each launched model, by uid. `state` tells how it is doing."""
        return self._transport.send(calls.list_models())

    def describe_model(self, model_uid: str) -> Json:
        return self._transport.send(calls.describe_model(model_uid))

    def get_model(self, model_uid: str) -> Any:
        """A handle with the methods that this model's abilities allow."""
        can_chat = "chat" in self.describe_model(model_uid).get("model_ability", ())
        handle = RESTfulChatModelHandle if can_chat else RESTfulGenerateModelHandle
        return handle(model_uid, self._transport)

    def terminate_model(self, model_uid: str) -> None:
        self._transport.send(calls.terminate_model(model_uid))

    def abort_request(self, model_uid: str, request_id: str) -> Json:
        """Stop the request that was sent with this `request_id`. `msg` is DONE or NOT_FOUND."""
        return self._transport.send(calls.abort_request(model_uid, request_id))

    def get_workers_info(self) -> list[Json]:
        """The live workers, with their devices and replicas."""
        return self._transport.send(calls.get_workers_info())

    def register_model(self, model_type: str, model: str, persist: bool = True) -> None:
        """Add a family to the catalog. `model` is its JSON, as a string."""
        self._transport.send(calls.register_model(model_type, model, persist))

    def unregister_model(self, model_type: str, model_name: str) -> None:
        self._transport.send(calls.unregister_model(model_type, model_name))

    def list_model_registrations(self, model_type: str, detailed: bool = False) -> list[Json]:
        return self._transport.send(calls.list_model_registrations(model_type, detailed))

    def get_model_registration(self, model_type: str, model_name: str) -> Json:
        return self._transport.send(calls.get_model_registration(model_type, model_name))

    def get_model_logs(self, model_uid: str, lines: int = 200) -> dict[str, str]:
        """The last lines that the model's processes wrote, by worker."""
        return self._transport.send(calls.get_model_logs(model_uid, lines))

    def create_key(self, name: str, role: str = "inference") -> Json:
        """Make an "inference" or an "admin" key. Its `secret` is not shown again."""
        return self._transport.send(calls.create_key(name, role))

    def list_keys(self) -> list[Json]:
        """Each key's role, and its counts of requests and tokens."""
        return self._transport.send(calls.list_keys())

    def revoke_key(self, name: str) -> None:
        self._transport.send(calls.revoke_key(name))

    def close(self) -> None:
        """Close the idle connections, which this client's handles share."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class RESTfulGenerateModelHandle:
    """A model that continues text. Get one from `RESTfulClient.get_model`.

    `generate_config` holds OpenAI's request fields. A reply is OpenAI's JSON as a dict, or with
    `"stream": True` a generator of its chunks. Closing that generator stops the request.
    """

    def __init__(self, model_uid: str, transport: Transport) -> None:
        self.model_uid = model_uid
        self._transport = transport

    def generate(self, prompt: str, generate_config: Mapping[str, Any] | None = None) -> Any:
        call = calls.generate(self.model_uid, prompt, generate_config)
        return self._transport.send_or_stream(call)


class RESTfulChatModelHandle(RESTfulGenerateModelHandle):
    """A model that also answers conversations."""

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        enable_thinking: bool | None = None,
        generate_config: Mapping[str, Any] | None = None,
    ) -> Any:
        call = calls.chat(self.model_uid, messages, tools, enable_thinking, generate_config)
        return self._transport.send_or_stream(call)
