"""What can be asked of a server, for both clients.

Where Xinference's client has the same method, the arguments have its names and its order.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, ClassVar

from xinf import settings
from xinf.client.calls import Call, Json, given, nothing, path
from xinf.client.contexts import ContextOperations
from xinf.client.credential import Credential
from xinf.client.endpoint import Endpoint
from xinf.client.handles import Handle
from xinf.client.operation import operation
from xinf.errors import XinfError


class ServerOperations:
    _transport_class: ClassVar[type[Any]]
    _context_class: ClassVar[type[ContextOperations]]
    _handles: ClassVar[Mapping[str, type[Handle]]]  # by ability, the first that a model has

    def __init__(self, base_url: str | None = None, api_key: str | None = None) -> None:
        endpoint = Endpoint.parse(base_url)
        self.base_url = endpoint.url
        self._credential = Credential(api_key or settings.api_key())
        self._transport = self._transport_class(endpoint, self._credential)

    @property
    def api_key(self) -> str | None:
        """The key that this client and its handles send."""
        return self._credential.key

    @operation
    def login(self, username: str, password: str) -> Call[None]:
        """Check an API key's name and secret, and use that key from now on."""
        body = {"username": username, "password": password}
        return Call("POST", "/token", lambda r: self._credential.replace(r["access_token"]), body)

    # Launching

    @operation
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
        replica: int = 1,
        n_worker: int = 1,
        n_gpu: int | str | None = "auto",
        peft_model_config: Mapping[str, Any] | None = None,
        request_limits: int | None = None,
        worker_ip: str | None = None,
        gpu_idx: int | Sequence[int] | None = None,
        replica_config: Sequence[Mapping[str, Any]] | None = None,
        model_path: str | None = None,
        enable_thinking: bool | None = None,
        enable_virtual_env: bool | None = None,
        virtual_env_packages: Sequence[str] | None = None,
        envs: Mapping[str, str] | None = None,
        virtual_env_find_links: Sequence[str] | None = None,
        *,
        wait_ready: bool = True,
        **options: Any,
    ) -> Call[str]:
        """Launch a catalog name, a hub id, or a folder or GGUF file on the server. Returns its uid.

        `options` are further launch fields, such as `context_length` and `idle_timeout`, and
        engine options. `n_gpu=None` means the CPU. Without `model_type`, the model's files say.
        """
        fields = {
            "model_name": model_name,
            "model_type": model_type,
            "model_engine": model_engine,
            "model_uid": model_uid,
            "model_size_in_billions": model_size_in_billions,
            "model_format": model_format,
            "quantization": quantization,
            "replica": replica,
            "n_worker": n_worker,
            "n_gpu": n_gpu,
            "peft_model_config": peft_model_config,
            "request_limits": request_limits,
            "worker_ip": worker_ip,
            "gpu_idx": gpu_idx,
            "replica_config": replica_config,
            "model_path": model_path,
            "enable_thinking": enable_thinking,
            "enable_virtual_env": enable_virtual_env,
            "virtual_env_packages": virtual_env_packages,
            "envs": envs,
            "virtual_env_find_links": virtual_env_find_links,
        }
        route, body = path("/v1/models", wait_ready=wait_ready), _launch_body(fields | options)
        return Call("POST", route, itemgetter("model_uid"), body, timeout_s=None)

    @operation
    def plan_launch(self, /, model_name: str, **fields: Any) -> Call[Json]:
        """Where `launch_model` would put the `replicas`, and whom it `evicts`. Starts nothing."""
        body = _launch_body({"model_name": model_name} | fields)
        return Call("POST", "/v1/models?dry_run=true", dict, body, timeout_s=None)

    @operation
    def apply_stack(
        self, models: Mapping[str, Mapping[str, Any]], prune: bool = False, dry_run: bool = False
    ) -> Call[Any]:
        """Change only what differs from these launch bodies, by uid. Returns a stream of steps.

        The server finishes the work even if the stream is closed.
        """
        body = {"models": dict(models), "prune": prune, "dry_run": dry_run}
        return Call("POST", "/v1/stack", dict, body, timeout_s=None, is_streamed=True)

    @operation
    def get_launch_model_progress(self, model_uid: str) -> Call[Json]:
        """The launch's `stage`, `progress` from 0 to 1, bytes downloaded, and `error` if any."""
        return Call("GET", path("/v1/models/{}/progress", model_uid), dict)

    @operation
    def cancel_launch_model(self, model_uid: str) -> Call[None]:
        """Stop a launch that has not finished, and free its uid."""
        return Call("POST", path("/v1/models/{}/cancel", model_uid), nothing)

    @operation
    def query_engine_by_model_name(
        self,
        model_name: str,
        model_type: str | None = "LLM",
        enable_virtual_env: bool | None = None,
    ) -> Call[dict[str, list[Json] | str]]:
        """By engine: the variants of a catalog family that it can run, or why it can run none."""
        names = [model_type, model_name] if model_type else [model_name]
        route = path(
            "/v1/engines" + "/{}" * len(names), *names, enable_virtual_env=enable_virtual_env
        )
        return Call("GET", route, dict)

    # Launched models

    @operation
    def list_models(self) -> Call[dict[str, Json]]:
        """The description of each launched model, by uid. `state` tells how it is doing."""

        def by_uid(reply: Json) -> dict[str, Json]:
            return {each["id"]: each for each in reply["data"] if not each.get("parent")}

        return Call("GET", "/v1/models", by_uid)

    @operation
    def describe_model(self, model_uid: str) -> Call[Json]:
        return Call("GET", path("/v1/models/{}", model_uid), dict)

    @operation
    def get_model(self, model_uid: str) -> Call[Any]:
        """A handle with the methods that this model's abilities allow."""

        def handle(description: Json) -> Handle:
            for ability, kind in self._handles.items():
                if ability in description["model_ability"]:
                    return kind(model_uid, self._transport)
            raise XinfError(f"This client cannot call {description['model_type']} models.")

        return Call("GET", path("/v1/models/{}", model_uid), handle)

    @operation
    def get_instance_info(
        self, model_name: str | None = None, model_uid: str | None = None
    ) -> Call[list[Json]]:
        """Each launch's `status` in Xinference's words, also while it is under way."""
        route = path("/v1/models/instances", model_name=model_name, model_uid=model_uid)
        return Call("GET", route, list)

    @operation
    def scale_model(self, model_uid: str, replica: int, wait_ready: bool = True) -> Call[None]:
        """Change the number of replicas while the model serves."""
        route = path("/v1/models/{}/scale", model_uid, wait_ready=wait_ready)
        return Call("POST", route, nothing, {"replica": replica}, timeout_s=None)

    @operation
    def terminate_model(self, model_uid: str) -> Call[None]:
        return Call("DELETE", path("/v1/models/{}", model_uid), nothing)

    @operation
    def load_adapter(self, model_uid: str, name: str, local_path: str) -> Call[str]:
        """Add a LoRA adapter from a folder on the workers. Returns `uid:name`, to call it by."""
        route, body = (
            path("/v1/models/{}/adapters", model_uid),
            {"lora_name": name, "local_path": local_path},
        )
        return Call("POST", route, itemgetter("model_uid"), body, timeout_s=None)

    @operation
    def unload_adapter(self, model_uid: str, name: str) -> Call[None]:
        return Call("DELETE", path("/v1/models/{}/adapters/{}", model_uid, name), nothing)

    @operation
    def abort_request(
        self, model_uid: str, request_id: str, block_duration: int = 30
    ) -> Call[Json]:
        """Stop the request that was sent with this `request_id`. `msg` is DONE or NOT_FOUND.

        `block_duration` is Xinference's, and has no effect: the id can be used again at once.
        """
        return Call("POST", path("/v1/models/{}/requests/{}/abort", model_uid, request_id), dict)

    @operation
    def get_model_logs(self, model_uid: str, lines: int = 200) -> Call[dict[str, str]]:
        """The last lines that the model's processes wrote, by worker."""
        return Call("GET", path("/v1/models/{}/logs", model_uid, lines=lines), dict)

    # The catalog, and downloaded weights

    @operation
    def register_model(
        self, model_type: str, model: str, persist: bool = True, worker_ip: str | None = None
    ) -> Call[None]:
        """Add a family to the catalog. `model` is its JSON, as a string."""
        body = given({"model": model, "persist": persist, "worker_ip": worker_ip})
        return Call("POST", path("/v1/model_registrations/{}", model_type), nothing, body)

    @operation
    def unregister_model(self, model_type: str, model_name: str) -> Call[None]:
        route = path("/v1/model_registrations/{}/{}", model_type, model_name)
        return Call("DELETE", route, nothing)

    @operation
    def list_model_registrations(self, model_type: str, detailed: bool = False) -> Call[list[Json]]:
        return Call("GET", path("/v1/model_registrations/{}", model_type, detailed=detailed), list)

    @operation
    def get_model_registration(self, model_type: str, model_name: str) -> Call[Json]:
        return Call("GET", path("/v1/model_registrations/{}/{}", model_type, model_name), dict)

    @operation
    def list_cached_models(
        self, model_name: str | None = None, worker_ip: str | None = None
    ) -> Call[list[Json]]:
        """The downloads that the workers hold, each with its `model_version`, path and size."""
        route = path("/v1/cache/models", model_name=model_name, worker_ip=worker_ip)
        return Call("GET", route, itemgetter("list"))

    @operation
    def list_deletable_models(self, model_version: str, worker_ip: str | None = None) -> Call[Json]:
        """The `paths` that `confirm_and_remove_model` would delete."""
        route = path("/v1/cache/models/files", model_version=model_version, worker_ip=worker_ip)
        return Call("GET", route, dict)

    @operation
    def confirm_and_remove_model(
        self, model_version: str, worker_ip: str | None = None
    ) -> Call[bool]:
        """Delete a download from the workers' disks."""
        route = path("/v1/cache/models", model_version=model_version, worker_ip=worker_ip)
        return Call("DELETE", route, itemgetter("result"), timeout_s=None)

    # The cluster

    @operation
    def get_workers_info(self) -> Call[list[Json]]:
        """The live workers, with their devices, engines and replicas."""
        return Call("GET", "/v1/workers", list)

    @operation
    def get_supervisor_info(self) -> Call[Json]:
        return Call("GET", "/v1/supervisor", dict)

    @operation
    def create_key(self, name: str, role: str = "inference") -> Call[Json]:
        """Make an "inference" or an "admin" key. Its `secret` is not shown again."""
        return Call("POST", "/v1/keys", dict, {"name": name, "role": role})

    @operation
    def list_keys(self) -> Call[list[Json]]:
        """Each key's role, and its counts of requests and tokens."""
        return Call("GET", "/v1/keys", list)

    @operation
    def revoke_key(self, name: str) -> Call[None]:
        return Call("DELETE", path("/v1/keys/{}", name), nothing)

    # KV contexts

    @operation
    def create_context(
        self,
        model: str,
        adapter: str | None = None,
        name: str | None = None,
        idle_timeout: float | None = None,
    ) -> Call[Any]:
        """An empty context. As a `with` block's target, it is deleted at the block's end."""
        body = {"model": model, "adapter": adapter, "name": name, "idle_timeout": idle_timeout}
        return Call("POST", "/v1/contexts", self._context, given(body), timeout_s=None)

    @operation
    def get_context(self, id_or_name: str) -> Call[Any]:
        return Call("GET", path("/v1/contexts/{}", id_or_name), self._context)

    @operation
    def list_contexts(self) -> Call[list[Any]]:
        """Those of this client's key."""
        return Call("GET", "/v1/contexts", lambda reply: list(map(self._context, reply["data"])))

    def _context(self, description: Json) -> ContextOperations:
        return self._context_class(description, self._transport)


def _launch_body(fields: Mapping[str, Any]) -> Json:
    """`None` means unset, except that Xinference made it mean the CPU for `n_gpu`."""
    return {name: value for name, value in fields.items() if value is not None or name == "n_gpu"}
