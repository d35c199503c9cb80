"""What the API and the workers can ask of the cluster.

A launch, a scale, a wake or a terminate only edits the record of what should run, and waits for
the controller's loop to make it so.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from xinf.cluster import descriptions, launches
from xinf.cluster.adapters import Adapters
from xinf.cluster.controller import Controller
from xinf.cluster.deployment import Deployment
from xinf.cluster.fleet import WorkerHandle
from xinf.cluster.polling import answers
from xinf.cluster.reconcile import Decision
from xinf.cluster.registry import Registry
from xinf.cluster.state import WorkerReport
from xinf.cluster.store import Store
from xinf.cluster.timing import Timing
from xinf.errors import ConflictError, LaunchError, NotFoundError, UnavailableError, XinfError
from xinf.model.resolve import resolve
from xinf.protocol.management import (
    EngineOffer,
    LaunchPlan,
    LaunchProgress,
    LaunchRequest,
    ModelDescription,
    ModelState,
    WorkerDescription,
)

_LOG_SECONDS = 5.0
_SILENT = "(This worker did not answer.)\n"


@dataclass(frozen=True, slots=True)
class ModelStatus:
    uid: str
    state: ModelState
    replicas_wanted: int  # none while it sleeps
    replicas_ready: int
    restarts: int


@dataclass(frozen=True, slots=True)
class ClusterStatus:
    models: tuple[ModelStatus, ...]
    workers: tuple[str, ...]  # the addresses of the live ones


class Supervisor:
    def __init__(
        self,
        connect: Callable[[str], WorkerHandle],
        store: Store,
        *,
        local_worker: str | None = None,
        timing: Timing | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`local_worker` is the address of a worker in this same process."""
        self.registry = Registry(store)
        self.controller = Controller(connect, store, timing or Timing(), clock, local_worker)
        self.deployments = self.controller.deployments
        self.adapters = Adapters(self.deployments)
        self.applying = asyncio.Lock()  # one stack at a time

    async def run(self) -> None:
        await self.controller.run()

    async def report(self, report: WorkerReport) -> None:
        """A worker's first report registers it."""
        self.controller.record(report)

    async def launch(self, request: LaunchRequest, wait_ready: bool) -> str:
        deployment = self._deployment_of(request)
        self.deployments.add(deployment)
        self.controller.nudge()
        while wait_ready and deployment.info is None:
            await self._next_pass(deployment)
        return deployment.uid

    async def dry_run(self, request: LaunchRequest, without: Collection[str] = ()) -> LaunchPlan:
        """What `launch` would do now, or its refusal, were the uids in `without` terminated."""
        candidate = self._deployment_of(request)
        if candidate.uid not in without:
            self.deployments.check_free(candidate.uid)
        candidate.launch, candidate.footprint = await self.controller.surveyor.prepare(candidate)
        decision, reports = self._try_out(candidate, without), self.controller.fleet.reports()
        return descriptions.describe_plan(candidate.launch, decision, reports)

    async def scale(self, uid: str, count: int, wait_ready: bool) -> None:
        """Also gives a model that has failed another chance."""
        deployment = self.launched(uid)
        if count > deployment.replica_count:
            footprint = deployment.replica_footprint
            self._try_out(Deployment(deployment.launch, count, footprint, was_placed=True))
        self.deployments.amend(deployment, replica_count=count)
        deployment.restarts.forgive()
        self.controller.nudge()
        while wait_ready:
            await self._next_pass(deployment)
            if deployment.state in ("ready", "sleeping"):
                return
            if deployment.restarts.has_given_up or deployment.refusal:
                raise LaunchError(
                    f"{uid!r} has {len(deployment.ready)} of {count} replicas. {deployment.problem}"
                )

    async def terminate(self, uid: str) -> None:
        """Returns when the model's processes and downloads are gone, or their workers are lost."""
        if self.deployments.discard_unrestored(uid):
            return
        deployment = self.deployments.find(uid)
        if deployment.info is None:
            cancelled = LaunchError(
                f"The launch of {uid!r} was cancelled.", code="launch_cancelled"
            )
            self.deployments.withdraw(deployment, cancelled, is_failure=True)
        else:
            stopped = UnavailableError(f"{uid!r} was stopped: someone terminated it.")
            self.deployments.withdraw(deployment, stopped, is_failure=False)
        self.controller.nudge()
        fleet, launch_id = self.controller.fleet, deployment.launch.id
        # A worker that takes no orders is not waited for. The loop keeps trying it.
        while fleet.workers_running(launch_id) - fleet.troubles().keys():
            await self.controller.next_pass()

    async def cancel(self, uid: str) -> None:
        if self.deployments.find(uid).info is not None:
            raise ConflictError(f"{uid!r} has finished launching. Terminate it instead.")
        await self.terminate(uid)

    def wake(self, deployment: Deployment) -> None:
        if deployment.is_asleep:
            self.deployments.update(deployment, is_asleep=False)
            deployment.wanted_since = self.controller.clock()
            deployment.restarts.forgive()
            self.controller.nudge()

    async def progress(self, uid: str) -> LaunchProgress:
        if failure := self.deployments.failure(uid):
            return LaunchProgress(stage="failed", error=failure.message)
        return descriptions.describe_progress(self.deployments.find(uid))

    async def list_models(self) -> list[ModelDescription]:
        """Those whose launch has finished, whatever their state is now."""
        return [descriptions.describe_model(each) for each in self.deployments.all() if each.info]

    async def describe(self, model: str) -> ModelDescription:
        uid, adapter = self.adapters.resolve(model)
        if adapter is None:
            return descriptions.describe_model(self.launched(uid))
        return descriptions.describe_adapter(self.launched(uid), adapter)

    async def list_adapters(self) -> list[ModelDescription]:
        launched = (each for each in self.deployments.all() if each.info)
        return [
            descriptions.describe_adapter(d, name) for d in launched for name in d.launch.adapters
        ]

    async def workers(self) -> list[WorkerDescription]:
        return descriptions.describe_workers(
            self.controller.fleet.reports(), await self.list_models()
        )

    async def engines_for(self, family_name: str) -> list[EngineOffer]:
        """Which engines can run each variant of a family here, and why the others cannot."""
        if (family := self.registry.families.get(family_name.lower())) is None:
            raise NotFoundError(
                f"There is no family named {family_name!r:.260}. See `xinf registrations`.",
                param="model_name",
                code="model_not_found",
            )
        return descriptions.describe_offers(family, self.controller.fleet.reports())

    async def status(self) -> ClusterStatus:
        models = (
            ModelStatus(
                each.uid,
                each.state,
                replicas_wanted=0 if each.is_asleep else each.replica_count,
                replicas_ready=len(each.ready),
                restarts=each.restarts.total,
            )
            for each in self.deployments.all()
        )
        workers = sorted(report.address for report in self.controller.fleet.reports())
        return ClusterStatus(tuple(models), tuple(workers))

    async def logs(self, uid: str, lines: int) -> dict[str, str]:
        """The last lines, by each worker that has run it, also after its launch has failed."""
        launch_id = self.deployments.find(uid, or_failed=True).launch.id

        async def read(worker: str) -> str:
            return await self.controller.connect(worker).logs(launch_id, lines)

        workers = sorted(report.address for report in self.controller.fleet.reports())
        texts = await answers({worker: read(worker) for worker in workers}, _LOG_SECONDS)
        return {worker: text for worker in workers if (text := texts.get(worker, _SILENT))}

    def launched(self, uid: str) -> Deployment:
        deployment = self.deployments.find(uid)
        if deployment.info is None:
            raise not_ready(deployment)
        return deployment

    def _deployment_of(self, request: LaunchRequest) -> Deployment:
        launch = launches.from_request(request, resolve(request, self.registry.families))
        body = request.model_dump(mode="json", exclude_defaults=True)
        return Deployment(launch, len(launch.pins) or request.replica, request=body)

    def _try_out(self, candidate: Deployment, without: Collection[str] = ()) -> Decision:
        """Plan as if `candidate` were wanted, last in line and in whole."""
        others = [each for each in self.deployments.all() if each.launch.id != candidate.launch.id]
        others = [each for each in others if each.uid not in without]
        plan = self.controller.plan([*others, replace(candidate, wanted_since=float("inf"))])
        decision = plan.decisions.get(candidate.launch.id, Decision())
        if decision.refusal:
            raise decision.refusal
        return decision

    async def _next_pass(self, deployment: Deployment) -> None:
        await self.controller.next_pass()
        if deployment.ending is not None:
            raise deployment.ending


def not_ready(deployment: Deployment) -> XinfError:
    """Why a model cannot take a request now."""
    uid, state = deployment.uid, deployment.state
    if state == "failed":
        return UnavailableError(
            f"{uid!r} has failed. {deployment.problem} See `xinf logs {uid}`. To try again, run "
            f"`xinf scale {uid} {deployment.replica_count}`.",
            param="model",
            code="model_failed",
        )
    doing = descriptions.describe_progress(deployment).stage if state == "launching" else state
    return UnavailableError(
        f"{uid!r} is not ready: it is {doing}. "
        f"{deployment.problem or f'See /v1/models/{uid}/progress.'}",
        param="model",
        code="model_not_ready",
    )
