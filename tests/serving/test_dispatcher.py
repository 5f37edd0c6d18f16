"""A replica makes text while the next step runs, so it learns late of a stop in that text."""

from types import SimpleNamespace

import pytest

from oslo.inference.request import Output
from oslo.serving import DeployConfig, dispatcher
from oslo.serving.errors import ApiError
from oslo.serving.served import Served
from oslo.workers.group import WorkerError
from tests.serving.test_requests import prepared


class Spelling:
    """An engine, and its scheduler, that answer one request with these tokens and then lose their workers."""

    def __init__(self, tokens):
        self.scheduler = self
        self.group = SimpleNamespace(is_running=True)
        self.has_work = self.has_answer = self.has_started = False
        self.reused = 0
        self._tokens = list(tokens)

    def add(self, request):
        self.has_work = self.has_started = True

    def sequence(self, request_id):
        return self

    def update(self, output):
        self.has_answer = True

    def remove(self, request_id, has_failed):
        self.has_work = False

    def reset(self):
        self.on_reset()

    def step(self, meanwhile):
        meanwhile()
        if not self._tokens:
            raise WorkerError("A worker has ended.")
        return [Output(0, self._tokens.pop(0))]


@pytest.mark.parametrize("stop", ["d", "never"])
def test_text_that_waits_is_sent_up_to_its_stop_even_if_a_later_step_fails(chatty, monkeypatch, stop):
    monkeypatch.setattr(dispatcher, "_WRITE_SECONDS", float("inf"))
    served = Served(DeployConfig(model=chatty))
    ((request, answer),) = prepared(served, {"prompt": "a", "stop": stop}).choices
    engine, results = Spelling(served.tokenizer.encode("abcdfg", add_special_tokens=False)), []
    queue = dispatcher.Dispatcher([engine], max_batch_size=1, max_queue=1)
    (replica,) = queue.replicas
    replica.is_ready, engine.on_reset = True, queue.closed.set
    queue.submit([dispatcher.GenerationTicket(results.append, 0, request, answer)])
    replica.serve()

    first, later, *errors = results
    assert [delta.text for delta in first] == ["a"] and not replica.active
    if stop == "d":
        assert ([delta.text for delta in later], later[-1].finish_reason) == (["b", "c", ""], "stop")
        assert (answer.tokens, errors) == (4, [])
    else:
        assert [delta.text for delta in later] == list("bcdfg")
        assert [(type(error), error.status) for error in errors] == [(ApiError, 503)]
