"""A stack: all the models that should run, and the steps that bring a server to that."""

from typing import Any, Literal

from pydantic import Field, field_validator

from xinf.protocol.body import Body
from xinf.protocol.management import LaunchRequest, Reply

MAX_MODELS = 1000

Action = Literal["keep", "launch", "scale", "relaunch", "terminate", "leave"]
Outcome = Literal["planned", "begun", "done", "failed"]


class StackRequest(Body):
    """The body of `POST /v1/stack`."""

    models: dict[str, LaunchRequest] = Field(max_length=MAX_MODELS)  # by uid
    prune: bool = False  # terminate the models that it does not list
    dry_run: bool = False

    @field_validator("models", mode="before")
    @classmethod
    def _name_launches(cls, models: Any) -> Any:
        if not isinstance(models, dict):
            return models
        return {uid: cls._named(uid, launch) for uid, launch in models.items()}

    @classmethod
    def _named(cls, uid: str, launch: Any) -> Any:
        if not isinstance(launch, dict):
            return launch
        if launch.get("model_uid") not in (None, uid):
            raise cls.fault(f"{uid}.model_uid", "an entry's name is its uid, so leave this out")
        return launch | {"model_uid": uid}


class Step(Reply):
    """What happens to one model. An event of `POST /v1/stack`."""

    model_uid: str
    action: Action
    detail: str = ""  # what differs
    outcome: Outcome = "planned"
    cause: str | None = None  # of a failure. An event with `error` would end the stream

    def __str__(self) -> str:
        what = f"{self.action} {self.model_uid}" + (f" ({self.detail})" if self.detail else "")
        return f"{what}: {self.outcome}. {self.cause or ''}".rstrip()
