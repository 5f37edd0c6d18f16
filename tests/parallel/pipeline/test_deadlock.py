"""Plays each schedule's traffic under NCCL's rules, which are stricter than gloo's.

A rank's calls run in order, and a call blocks until a peer's current call has matched each of its sends and receives.
"""

from collections import deque
from typing import NamedTuple, get_args
from unittest import mock

import pytest
import torch.distributed as dist

import oslo
from oslo.distributed.layout import PipelineSchedule
from oslo.parallel.pipeline import link
from oslo.parallel.pipeline.orders import Transfer, one_forward_one_backward, plan
from tests.support import models
from tests.support.models import Layout

SCHEDULES = get_args(PipelineSchedule)


class Operation(NamedTuple):
    is_send: bool
    peer: int
    message: tuple


def calls_of_1f1b(stages, order):
    calls, held = [], []
    for step in order:
        for transfer in step.transfers(range(stages)):
            held.append(Operation(*transfer))
            if not (transfer.is_send and step.holds_send):
                calls.append(held)
                held = []
    assert not held
    return calls


def calls_of(schedule, stages, count):
    """For each rank, its calls; for each call, its operations."""
    if schedule == "1f1b":
        return [calls_of_1f1b(stages, one_forward_one_backward(rank, stages, count)) for rank in range(stages)]
    plans = plan(schedule, stages, count)
    return [[[Operation(*step)] for step in steps if isinstance(step, Transfer)] for steps in plans]


def stuck_ranks(calls):
    queues = [deque(map(list, own)) for own in calls]
    moved = True
    while moved:
        moved = False
        for rank, queue in enumerate(queues):
            for mine in list(queue[0]) if queue else ():
                theirs = queues[mine.peer][0] if queues[mine.peer] else []
                match = next((other for other in theirs if other[:2] == (not mine.is_send, rank)), None)
                if match is None:
                    continue
                assert match.message == mine.message, "NCCL pairs operations by their order, and has no tags"
                moved = True
                for waiting, operation in ((queue, mine), (queues[mine.peer], match)):
                    waiting[0].remove(operation)
                    if not waiting[0]:
                        waiting.popleft()
    return [rank for rank, queue in enumerate(queues) if queue]


@pytest.mark.parametrize(("most_stages", "most_micro_batches"), [(5, 12), pytest.param(16, 32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_schedule_deadlocks(schedule, most_stages, most_micro_batches):
    for stages in range(2, most_stages + 1):
        for count in range(1, most_micro_batches + 1):
            calls = calls_of(schedule, stages, count)
            crossings = {"1f1b": stages - 1, "interleaved": 2 * stages - 1, "zero_bubble": 2 * stages - 2}[schedule]
            assert sum(len(call) for own in calls for call in own) == 4 * crossings * count
            assert not stuck_ranks(calls), (stages, count)


def test_the_rules_catch_1f1b_that_sends_at_once():
    orders = [[step._replace(holds_send=False) for step in one_forward_one_backward(rank, 2, 2)] for rank in range(2)]
    assert stuck_ranks([calls_of_1f1b(2, order) for order in orders]) == [0, 1]


def real_calls(layout):
    model = models.sharded("GPT2LMHeadModel", layout, micro_batch_size=1, n_layer=6).train()
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batched:
        oslo.forward_backward(model, **models.labelled("GPT2LMHeadModel", rows=7))
    # A gradient travels together with the last stage's results.
    return [list({(op.op is dist.isend, op.peer): None for op in call.args[0]}) for call in batched.call_args_list]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_what_is_played_is_what_real_ranks_send(ranks, schedule):
    played = [[[operation[:2] for operation in call] for call in own] for own in calls_of(schedule, 3, 7)]
    assert ranks.run(3, real_calls, Layout(1, 3, schedule=schedule)) == played


def sends_under_way(layout):
    """At each pass of 1F1B, and once the caller has run its last backward pass."""
    model = models.sharded("GPT2LMHeadModel", layout, micro_batch_size=1).train()
    under_way, counts, start, wait = set(), [], dist.batch_isend_irecv, link.wait_for_transfer

    def noted_start(operations):
        requests = start(operations)
        under_way.update(request for request, one in zip(requests, operations, strict=True) if one.op is dist.isend)
        return requests

    def noted_wait(request, *others):
        under_way.discard(request)
        wait(request, *others)

    model.transformer.register_forward_pre_hook(lambda *_: counts.append(len(under_way)))
    with (
        mock.patch.object(dist, "batch_isend_irecv", noted_start),
        mock.patch.object(link, "wait_for_transfer", noted_wait),
    ):
        outputs = model(**models.labelled("GPT2LMHeadModel", rows=3))
        for _ in range(len(outputs)):
            next(outputs).loss.backward()
        return counts[-3:], len(under_way), list(outputs)


def test_1f1b_computes_on_while_its_sends_travel_and_leaves_none_open(ranks):
    first, last = ranks.run(2, sends_under_way, Layout(1, 2))
    assert first == ([0, 1, 2], 0, []) and last[0][-1] > 0 and last[1:] == (0, [])
