"""Which LoRA adapters each model has. They are part of its launch, so they outlast a restart."""

from collections.abc import Mapping
from dataclasses import replace

from xinf.cluster.deployment import Deployment
from xinf.cluster.deployments import Deployments
from xinf.errors import ConflictError, InvalidRequestError, NotFoundError
from xinf.protocol.management import MAX_ADAPTERS


class Adapters:
    def __init__(self, deployments: Deployments) -> None:
        self._deployments = deployments

    def resolve(
        self, model: str, adapter: str | None = None, param: str = "lora_name"
    ) -> tuple[str, str | None]:
        """A uid and an adapter that it has, from a model that may be written `uid:name`."""
        uid, suffix = self.split(model)
        if suffix is None and adapter is None:
            return uid, None
        if suffix is not None and adapter not in (None, suffix):
            raise InvalidRequestError(
                f"{param}: the model names the adapter {suffix!r:.80}, and this names another.",
                param=param,
            )
        name, known = suffix or adapter, self._deployments.find(uid).launch.adapters
        if name in known:
            return uid, name
        problem = f"{uid!r} has no adapter named {name or ''!r:.80}. It has {_listed(known)}."
        if suffix is None:
            raise InvalidRequestError(problem, param=param)
        raise NotFoundError(problem, param="model", code="model_not_found")

    def split(self, model: str) -> tuple[str, str | None]:
        """Both may have colons. The longest uid wins."""
        if model in self._deployments:
            return model, None
        bases = (each.uid for each in self._deployments.all() if model.startswith(f"{each.uid}:"))
        uid = max(bases, key=len, default=None)
        return (model, None) if uid is None else (uid, model[len(uid) + 1 :])

    def path_of(self, uid: str, name: str | None) -> str | None:
        return None if name is None else self._deployments.find(uid).launch.adapters.get(name)

    def check_new(self, deployment: Deployment, name: str) -> None:
        known = _changeable(deployment)
        if name in known:
            raise ConflictError(
                f"{deployment.uid!r} already has an adapter named {name!r}. Unload that first.",
                param="lora_name",
            )
        if f"{deployment.uid}:{name}" in self._deployments:
            raise ConflictError(
                f"{deployment.uid}:{name} is the uid of a model. Choose another name.",
                param="lora_name",
            )
        if len(known) >= MAX_ADAPTERS:
            raise InvalidRequestError(f"A model can have {MAX_ADAPTERS} adapters. Unload one.")

    def add(self, deployment: Deployment, name: str, path: str, mark: str) -> None:
        self.check_new(deployment, name)
        deployment.adapter_marks[name] = mark
        self._save(deployment, {**deployment.launch.adapters, name: path})

    def remove(self, deployment: Deployment, name: str) -> None:
        known = dict(_changeable(deployment))
        if known.pop(name, None) is None:
            raise NotFoundError(
                f"{deployment.uid!r} has no adapter named {name!r:.80}. It has {_listed(known)}.",
                code="adapter_not_found",
            )
        self._save(deployment, known)
        deployment.adapter_marks.pop(name, None)

    def _save(self, deployment: Deployment, adapters: Mapping[str, str]) -> None:
        launch = deployment.launch
        assert launch.choice is not None
        options = {**launch.options, "adapters": adapters}
        choice = replace(launch.choice, backend=type(launch.backend)(options))
        launch = replace(launch, options=options, choice=choice)
        # So that applying a stack sees that they are no longer its entry's.
        loras = [{"lora_name": name, "local_path": path} for name, path in adapters.items()]
        request = {**(deployment.request or {}), "peft_model_config": {"lora_list": loras}}
        if not loras:
            del request["peft_model_config"]
        self._deployments.amend(deployment, launch=launch, request=request)


def _changeable(deployment: Deployment) -> Mapping[str, str]:
    if deployment.ending is not None:
        raise deployment.ending
    backend = deployment.launch.backend
    is_spread = backend.has_stages and any((p.n_gpu or 0) > 1 for p in deployment.launch.places)
    if deployment.launch.constraints.is_sharded or is_spread:
        raise InvalidRequestError(
            "A model in shards, or on several GPUs, takes no adapters.",
            code="unsupported_operation",
        )
    if not backend.changes_adapters:
        advice = " Give them at launch, with --lora-modules." if backend.kind == "LLM" else ""
        raise InvalidRequestError(
            f"The {backend.name} engine cannot load or unload adapters while it serves.{advice}",
            code="unsupported_operation",
        )
    return deployment.launch.adapters


def _listed(names: Mapping[str, str]) -> str:
    return ", ".join(list(names)[:10]) or "none"
