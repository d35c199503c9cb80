"""Which engine runs a launch, and why. Pure, so it is tested without a cluster."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from xinf.cluster.roster import Roster, abridged
from xinf.cluster.state import Choice, Constraints, Launch
from xinf.errors import InvalidRequestError
from xinf.model.backends import BUILT_IN, Backend, backends_for, find_backend
from xinf.model.spec import ModelSpec
from xinf.model.trust import check_remote_code

Verdicts = Mapping[type[Backend], InvalidRequestError]


def candidates(launch: Launch) -> list[Backend]:
    """The engines that take the launch as it is written, whatever the workers have installed."""
    backends, refusals = [], {}
    for kind in _considered(launch):
        try:
            backends.append(_build(kind, launch))
        except InvalidRequestError as error:
            refusals[kind] = error
    if not backends:
        raise _blame(refusals)
    return backends


def choose(launch: Launch, roster: Roster) -> Launch:
    """The launch with its engine and `n_gpu: auto` settled. Its spec has been surveyed."""
    on_gpus, on_cpu = _settled(launch, roster), _settled(launch, None)
    attempts = [on_gpus] if on_gpus.places == on_cpu.places else [on_gpus, on_cpu]
    absent: dict[type[Backend], str] = {}  # why no worker will do
    unwilling: dict[type[Backend], InvalidRequestError] = {}  # it would, but for an option
    for attempt in attempts:
        is_cpu = not attempt.places[0].n_gpu
        ranked = sorted(
            _considered(launch), key=lambda each: -(each.cpu_priority if is_cpu else each.priority)
        )
        passed_over = []
        for kind in ranked:
            if objection := _objection(kind, attempt.spec, attempt.places, roster):
                absent.setdefault(kind, objection)
                passed_over.append(f"Not {kind.name}: {objection}.")
                continue
            try:
                backend = _build(kind, attempt)
            except InvalidRequestError as error:
                unwilling.setdefault(kind, error)
                passed_over.append(f"Not {kind.name}: {error.message}")
                continue
            if attempt is not on_gpus and kind in absent:
                passed_over.insert(0, f"It cannot use the GPUs: {absent[kind]}.")
            reason = " ".join([_reason(attempt, kind, is_cpu), *passed_over])
            return replace(attempt, choice=Choice(backend, reason))
    raise _refusal(launch, absent, unwilling)


def why_not(kind: type[Backend], spec: ModelSpec, roster: Roster) -> str | None:
    """Why no worker can run the model with this engine, on its GPUs or on its CPU."""
    if not roster.reports:
        return "the cluster has no worker"
    counts = {0, roster.gpu_count(Constraints())}
    objections = [_objection(kind, spec, [Constraints(n)], roster) for n in sorted(counts)]
    return objections[-1] if all(objections) else None


def _considered(launch: Launch) -> list[type[Backend]]:
    return backends_for(launch.spec.kind, launch.engine)


def _settled(launch: Launch, roster: Roster | None) -> Launch:
    """With a GPU wherever it is `auto` and the roster has one. It then never moves to a CPU."""

    def settle(place: Constraints) -> Constraints:
        return replace(place, n_gpu=roster.gpu_count(place) if roster else place.n_gpu or 0)

    return launch.with_places(settle)


def _build(kind: type[Backend], launch: Launch) -> Backend:
    for place in launch.places:
        if (place.n_gpu or 0) > kind.max_gpus:
            param = "gpu_idx" if place.gpu_idx else "n_gpu"
            raise InvalidRequestError(
                f"{param}: this gives each replica {place.n_gpu} GPUs, and the {kind.name} engine "
                f"uses at most {kind.max_gpus}. To use more GPUs, ask for more replicas.",
                param=param,
            )
        if place.is_sharded and not kind.has_stages:
            raise InvalidRequestError(
                f"shards: only language models on the {BUILT_IN} engine can be cut into stages.",
                param="shards",
            )
        if place.n_worker > kind.max_workers and not place.is_sharded:
            peers = backends_for(kind.kind)
            able = [each.name for each in peers if each.max_workers >= place.n_worker]
            able += ["shards"] * kind.has_stages
            advice = f", or use {' or '.join(able)}" if able else ""
            raise InvalidRequestError(
                f"n_worker: the {kind.name} engine cannot spread a replica over {place.n_worker} "
                f"workers. Ask for more replicas{advice}.",
                param="n_worker",
            )
    backend = kind(launch.options)
    check_remote_code(backend)
    return backend


def _objection(
    kind: type[Backend], spec: ModelSpec, places: Iterable[Constraints], roster: Roster
) -> str | None:
    for place in places:
        able, unfit = roster.equipped(place), roster.unfit(kind, spec, place)
        fit = [worker for worker in able if worker not in unfit]
        if unfit and len(fit) < place.n_worker:
            reasons = abridged(list(dict.fromkeys(unfit.values())), "; or ")
            return f"on {abridged(list(unfit), ', ')}, {reasons}" if fit else reasons
    return None


def _reason(launch: Launch, kind: type[Backend], is_cpu: bool) -> str:
    if launch.engine is not None:
        return f"The launch asked for {kind.name}."
    device = "a CPU" if is_cpu else "a GPU"
    return f"It is the best usable engine for the {launch.spec.format} format on {device}."


def _blame(refusals: Verdicts) -> InvalidRequestError:
    """Of several engines' complaints about one launch, the built-in one's if it has one.

    While the model's kind is open, an option that only another kind takes shows what was meant.
    """
    first = find_backend(BUILT_IN) if find_backend(BUILT_IN) in refusals else next(iter(refusals))
    if refusals[first].code == "unknown_parameter":
        others = (error for each, error in refusals.items() if each.kind != first.kind)
        return next((error for error in others if error.code is None), refusals[first])
    return refusals[first]


def _refusal(
    launch: Launch, absent: Mapping[type[Backend], str], unwilling: Verdicts
) -> InvalidRequestError:
    if unwilling:  # changing the launch is less work than installing an engine
        return _blame(unwilling)
    subject = f"{launch.spec.name}, which has the {launch.spec.format} format"
    if launch.engine is not None:
        [(kind, objection)] = absent.items()
        message = f"{kind.name} cannot run {subject}: {objection}."
    else:
        reasons = (f"{kind.name}: {objection}." for kind, objection in absent.items())
        message = f"No engine can run {subject}. {' '.join(reasons)}"
    return InvalidRequestError(message, param="model_engine", code="no_usable_engine")
