"""Batching and the task runner, with a stand-in for the model that records what it is given."""

import queue
import threading
from dataclasses import dataclass

import pytest

from tests.servers import wait_until
from xinf.errors import InvalidRequestError, OverloadedError
from xinf.model.embedding.batcher import Batcher, BatchJob, pass_sizes
from xinf.model.task_runner import TaskRunner
from xinf.model.tasks import Task


@dataclass(frozen=True)
class Shout(Task):
    texts: tuple[str, ...]


class Shouter:
    """Each character is a token."""

    info = None

    def __init__(self, max_tokens=100):
        self.passes = []
        self.may_run = threading.Event()
        self.may_run.set()
        self.step = Batcher(self._forward, max_tokens, pass_tokens=10).step

    def prepare(self, task, style=None):
        if not task.texts:
            raise InvalidRequestError("Nothing to shout.")
        return BatchJob(task.texts, list(map(len, task.texts)), style, lambda outputs, _: outputs)

    def _forward(self, texts, style):
        self.passes.append(texts)
        self.may_run.wait()
        if "poison" in texts:
            raise ValueError("poisoned")
        return [text.upper() for text in texts], list(map(len, texts))


@pytest.fixture
def running():
    model, answers = Shouter(), queue.SimpleQueue()
    runner = TaskRunner(model, max_queued=3)
    runner.start(lambda ended: [answers.put(pair) for pair in ended.items()])
    yield model, runner, lambda count: dict(answers.get(timeout=60) for _ in range(count))
    model.may_run.set()
    runner.close()


@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [
        ([12, 11, 10, 10], [4]),  # 5 tokens of padding cost less than a pass
        ([60, 5, 5, 5], [1, 3]),
        ([30, 30, 29, 29], [2, 2]),  # together they would be padded to 120
        ([500], [1]),
    ],
)
def test_inputs_share_a_pass_unless_padding_costs_more(lengths, sizes):
    assert pass_sizes(lengths, max_tokens=100, pass_tokens=10) == sizes


def test_merged_requests_get_their_own_outputs_and_counts_and_styles_do_not_mix():
    model = Shouter()
    texts = [("a", "bbb"), ("cc",), ("d",)]
    jobs = [model.prepare(Shout(each), style) for each, style in zip(texts, "xxy", strict=True)]
    model.step(jobs)
    assert model.passes == [["bbb", "cc", "a"], ["d"]]
    assert [(job.result, job.prompt_tokens) for job in jobs] == [
        (["A", "BBB"], 4),
        (["CC"], 2),
        (["D"], 1),
    ]


@pytest.mark.parametrize(("length", "steps"), [(10, 1), (150, 2)])
def test_a_large_request_does_not_hold_up_a_small_one(length, steps):
    model = Shouter()
    large, small = model.prepare(Shout(("x" * length,) * 500)), model.prepare(Shout(("hi",)))
    for _ in range(steps):
        model.step([large, small])
    assert small.result == ["HI"]
    assert 0 < large.prompt_tokens <= 150


def test_a_job_whose_result_cannot_be_made_fails_again_alone_and_the_others_finish():
    model = Shouter()
    bad, good = BatchJob(["a"], [1], None, lambda *_: 1 / 0), model.prepare(Shout(("b",)))
    for jobs in ([bad, good], [bad]):
        with pytest.raises(ZeroDivisionError):
            model.step(jobs)
    model.step([good])
    assert good.result == ["B"]


def test_a_task_that_breaks_the_model_fails_alone(running):
    model, runner, collect = running
    model.may_run.clear()
    runner.submit(Shout(("first",), id="first"))
    wait_until(lambda: model.passes, "the model is busy")
    runner.submit(Shout(("poison",), id="bad"))
    runner.submit(Shout(("honest",), id="good"))
    wait_until(lambda: runner.stats().running == 3, "all are prepared")
    model.may_run.set()
    answers = collect(3)
    assert sorted(model.passes[1]) == ["honest", "poison"]
    assert answers["good"].result == ["HONEST"]
    assert "poisoned" in answers["bad"].failure.message

    runner.submit(Shout((), id="empty"))
    assert isinstance(collect(1)["empty"].failure, InvalidRequestError)


def test_a_hung_step_shows_the_queue_is_bounded_and_an_abort_frees_a_place(running):
    model, runner, collect = running
    model.may_run.clear()
    for name in "abc":
        runner.submit(Shout((name * 100,) * 50, id=name))
    wait_until(lambda: runner.stats().step_seconds > 0, "a step is under way")
    with pytest.raises(OverloadedError, match="3 open requests"):
        runner.submit(Shout(("d",), id="d"))
    for name in "abc":
        runner.abort(name)
    assert {answer.reason for answer in collect(3).values()} == {"abort"}

    runner.submit(Shout(("d",), id="d"))
    model.may_run.set()
    assert collect(1)["d"].result == ["D"]
    assert len(model.passes) <= 2
