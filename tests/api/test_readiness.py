from dataclasses import fields, replace

import pytest

from xinf.api.readiness import assess
from xinf.cluster.supervisor import ClusterStatus, ModelStatus
from xinf.engine.engine import EngineStats

IDLE = EngineStats(**{field.name: 0 for field in fields(EngineStats)})
QUEUED = replace(IDLE, running=32, waiting=200, step_seconds=59)
HUNG = replace(IDLE, running=1, step_seconds=61)
SILENT = None


@pytest.mark.parametrize(
    ("models", "status"),
    [
        ([], "ready"),
        ([("sleeping", []), ("launching", [])], "ready"),
        ([("ready", [QUEUED]), ("ready", [IDLE])], "busy"),
        ([("ready", [HUNG])], "stuck"),
        ([("degraded", [HUNG, SILENT])], "stuck"),
        ([("ready", [HUNG, IDLE])], "degraded"),
        ([("ready", [HUNG]), ("sleeping", [])], "degraded"),
        ([("failed", []), ("ready", [IDLE])], "degraded"),
    ],
)
def test_a_server_is_stuck_only_when_no_model_can_make_progress(models, status):
    listed = [ModelStatus(f"m{n}", state, 1, 1, 0) for n, (state, _) in enumerate(models)]
    engines = {
        (f"m{n}", f"r{r}"): stats
        for n, (_, replicas) in enumerate(models)
        for r, stats in enumerate(replicas)
    }
    assert assess(ClusterStatus(tuple(listed), ("worker",)), engines, 60).status == status


def test_a_supervisor_with_no_worker_is_degraded():
    assert assess(ClusterStatus((), ()), {}, 60).status == "degraded"
