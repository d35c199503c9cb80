"""Brings the cluster to what a stack lists, and changes only what differs."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any
from uuid import uuid4

from xinf.cluster import launches
from xinf.cluster.deployment import Deployment
from xinf.cluster.supervisor import Supervisor
from xinf.errors import InvalidRequestError, LaunchError, XinfError
from xinf.model.resolve import resolve
from xinf.protocol.management import LaunchRequest
from xinf.protocol.stack import Action, Outcome, StackRequest, Step

_UNTOUCHED = " Its last launch was left as it is."

_SPELLINGS: Mapping[str, Callable[[Any], object]] = {
    "n_gpu": str,
    "model_size_in_billions": lambda size: float(str(size).replace("_", ".")),
    **dict.fromkeys(("model_engine", "model_format", "quantization", "download_hub"), str.lower),
}


def plan(supervisor: Supervisor, stack: StackRequest) -> list[Step]:
    """A step for every model, listed or running. A mistake in any entry refuses the whole stack."""
    running = {each.uid: each for each in supervisor.deployments.all()}
    steps = [_compare(uid, wanted, running.pop(uid, None)) for uid, wanted in stack.models.items()]
    for step in _those(steps, "launch", "relaunch"):
        wanted = stack.models[step.model_uid]
        try:
            launches.from_request(wanted, resolve(wanted, supervisor.registry.families))
        except XinfError as error:
            raise _mistake_in(step.model_uid, error) from error
    action: Action = "terminate" if stack.prune else "leave"
    return steps + [Step(model_uid=uid, action=action, detail="not listed") for uid in running]


async def apply(
    supervisor: Supervisor, stack: StackRequest, report: Callable[[Step], None], *, is_strict: bool
) -> None:
    """Each step is reported until it is done or has failed; in a dry run, as planned or failed.

    If `is_strict`, a wrong engine option refuses the whole stack, and otherwise only its entry.
    """
    async with supervisor.applying:
        # Workers that are coming back after a restart may hold the room that the stack needs.
        while not supervisor.controller.fleet.is_complete:
            await supervisor.controller.next_pass()
        await _Application(supervisor, stack, report, is_strict).run(plan(supervisor, stack))


class _Application:
    def __init__(
        self,
        supervisor: Supervisor,
        stack: StackRequest,
        report: Callable[[Step], None],
        is_strict: bool,
    ) -> None:
        self._supervisor = supervisor
        self._stack = stack
        self._report = report
        self._is_strict = is_strict

    async def run(self, steps: list[Step]) -> None:
        steps = await self._check(steps)
        if self._stack.dry_run:
            for step in steps:
                self._report(step)
            return
        # What frees memory comes first. A relaunch runs alone, so that its room is still there
        # if the old launch has to be put back.
        shrinking = [step for step in _those(steps, "scale") if self._shrinks(step.model_uid)]
        for step in (*_those(steps, "leave", "terminate"), *shrinking, *_those(steps, "relaunch")):
            await self._take(step)
        rest = [step for step in _those(steps, "keep", "scale", "launch") if step not in shrinking]
        await asyncio.gather(*map(self._take, rest))

    async def _check(self, steps: list[Step]) -> list[Step]:
        """The steps that may work, judged from the models' files and the workers' room."""
        giving_way = {step.model_uid for step in _those(steps, "terminate", "relaunch", "scale")}
        checked = await asyncio.gather(*(self._checked(step, giving_way) for step in steps))
        if None not in checked:
            return steps
        # An entry that cannot launch may be a running model under a new name.
        spared = {"action": "leave", "detail": "not pruned, since an entry failed"}
        return [
            step.model_copy(update=spared) if step.action == "terminate" else step
            for step in checked
            if step is not None
        ]

    async def _checked(self, step: Step, giving_way: Collection[str]) -> Step | None:
        if step.action in ("launch", "relaunch"):
            wanted = self._stack.models[step.model_uid]
            try:
                await self._supervisor.dry_run(wanted, without=giving_way)
            except XinfError as error:
                # Only now is it known which engine's options these are.
                if self._is_strict and error.param in (wanted.model_extra or ()):
                    raise _mistake_in(step.model_uid, error) from error
                untouched = _UNTOUCHED if step.action == "relaunch" else ""
                self._tell(step, "failed", error.message + untouched)
                return None
        return step

    async def _take(self, step: Step) -> None:
        uid = step.model_uid
        if step.action not in ("keep", "leave"):
            self._tell(step, "begun")
        try:
            match step.action:
                case "terminate":
                    await self._supervisor.terminate(uid)
                case "launch":
                    await self._supervisor.launch(self._stack.models[uid], wait_ready=True)
                case "relaunch":
                    await self._relaunch(uid)
                case "keep" | "scale":
                    await self._settle(uid, _replicas(self._stack.models[uid]))
        except XinfError as error:
            self._tell(step, "failed", error.message)
        else:
            self._tell(step, "done")

    async def _relaunch(self, uid: str) -> None:
        try:  # again, now that only its own room can be counted on
            await self._supervisor.dry_run(self._stack.models[uid], without={uid})
        except XinfError as error:
            raise LaunchError(error.message + _UNTOUCHED) from error
        old = self._supervisor.deployments.find(uid)
        await self._supervisor.terminate(uid)
        try:
            await self._supervisor.launch(self._stack.models[uid], wait_ready=True)
        except XinfError as error:
            if error.code == "launch_cancelled":  # someone wants the uid gone
                raise
            restored = await _failure_of(self._put_back(old))
            news = f"could not be put back: {restored}" if restored else "was put back."
            raise LaunchError(f"Its last launch {news} The new one failed: {error}") from error

    async def _put_back(self, old: Deployment) -> None:
        """As it was chosen and measured, so that it needs neither the hub nor its family."""
        again = Deployment.from_json(old.to_json())
        again.launch, again.may_have_strays = replace(old.launch, id=uuid4().hex), False
        self._supervisor.deployments.add(again)
        self._supervisor.controller.nudge()
        await self._settle(again.uid, again.replica_count)

    async def _settle(self, uid: str, count: int) -> None:
        """Wait until it has `count` replicas. One that has failed gets another chance."""
        while (deployment := self._supervisor.deployments.find(uid)).info is None:
            await self._supervisor.controller.next_pass()
        if deployment.replica_count != count or deployment.state not in ("ready", "sleeping"):
            await self._supervisor.scale(uid, count, wait_ready=True)

    def _shrinks(self, uid: str) -> bool:
        count = _replicas(self._stack.models[uid])
        running = self._supervisor.deployments.all()
        return any(each.uid == uid and each.replica_count > count for each in running)

    def _tell(self, step: Step, outcome: Outcome, cause: str | None = None) -> None:
        self._report(step.model_copy(update={"outcome": outcome, "cause": cause}))


def _compare(uid: str, wanted: LaunchRequest, running: Deployment | None) -> Step:
    if running is None:
        return Step(model_uid=uid, action="launch", detail=wanted.model_name)
    old = _essence(running.request or {})
    new = _essence(wanted.model_dump(mode="json", exclude_defaults=True))
    # Naming the type that the files showed is no change, and Xinference's client always names one.
    if "model_type" in new or old.get("model_type") == "LLM":
        old["model_type"] = running.launch.spec.kind or old.get("model_type")
        new.setdefault("model_type", "LLM")
    # Only the names, since values such as `envs` can be secrets.
    if changed := sorted(name for name in old | new if old.get(name) != new.get(name)):
        return Step(model_uid=uid, action="relaunch", detail=", ".join(changed))
    if (count := _replicas(wanted)) != running.replica_count:
        return Step(model_uid=uid, action="scale", detail=f"{running.replica_count} to {count}")
    return Step(model_uid=uid, action="keep")


def _essence(body: Mapping[str, Any]) -> dict[str, Any]:
    """The fields whose change needs a new process, each in one spelling."""
    return {
        name: _SPELLINGS[name](value) if name in _SPELLINGS else value
        for name, value in body.items()
        if name not in ("model_uid", "replica")
    }


def _mistake_in(uid: str, error: XinfError) -> InvalidRequestError:
    param = f"models.{uid}.{error.param}" if error.param else f"models.{uid}"
    message = f"{param}: {error.message.removeprefix(f'{error.param}: ')}"
    return InvalidRequestError(message, param=param, code=error.code)


def _replicas(launch: LaunchRequest) -> int:
    return len(launch.replica_config) or launch.replica


def _those(steps: Iterable[Step], *actions: Action) -> list[Step]:
    return [step for step in steps if step.action in actions]


async def _failure_of(work: Awaitable[None]) -> XinfError | None:
    try:
        await work
    except XinfError as error:
        return error
    return None
