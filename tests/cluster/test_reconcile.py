from xinf.cluster.reconcile import Start, Stop, reconcile
from xinf.cluster.state import Launch, ReplicaStatus, WorkerReport

A, B = (Launch(name, name, spec=None, backend=None, created=0) for name in "ab")


def worker(address, *launch_ids):
    replicas = tuple(ReplicaStatus(f"{address}/{id_}", id_) for id_ in launch_ids)
    return WorkerReport(address, 1, replicas)


def test_nothing_happens_when_what_runs_is_what_should():
    assert reconcile([A, B], [worker("w1", "a"), worker("w2", "b")]) == []


def test_a_launch_waits_for_a_worker():
    assert reconcile([A], []) == []


def test_a_launch_goes_to_the_emptiest_worker():
    assert reconcile([A, B], [worker("w1", "a"), worker("w2")]) == [Start("w2", B)]


def test_unwanted_and_duplicate_replicas_are_stopped():
    reports = [worker("w1", "a", "b"), worker("w2", "a")]
    assert reconcile([A], reports) == [Stop("w1", "w1/b"), Stop("w2", "w2/a")]
