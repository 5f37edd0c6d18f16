"""A rank that dies or hangs ends the whole job. No launcher helps here, as none would on another machine."""

import os
import signal
import time

import pytest
import torch.distributed as dist

import oslo
from tests.support import models
from tests.support.models import Layout
from tests.support.ranks import CONTEXT, TIMEOUT, job

NAME = "GPT2LMHeadModel"
VICTIM = 3


def train_until(fault, layout, timeout, has_happened):
    model = oslo.parallelize(models.plain(NAME), **layout.arguments | {"timeout": timeout}).train()
    for _ in range(2):
        oslo.forward_backward(model, **models.labelled(NAME))
        if dist.get_rank() == VICTIM:
            model.transformer.register_forward_hook(lambda *_: (has_happened.set(), fault()))
    oslo.forward_backward(model, **models.labelled(NAME))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(TIMEOUT)


def exit_codes(processes, seconds):
    """None for a process that is still running after that long."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    return [process.exitcode for process in processes]


layouts = pytest.mark.parametrize("layout", [Layout(2, 2), Layout(2, 2, schedule="zero_bubble")], ids=str)


@pytest.mark.sampled(every=2)
@layouts
def test_a_rank_that_is_killed_mid_step_ends_the_job_within_10_seconds(layout):
    with job(4, train_until, die, layout, TIMEOUT, has_happened := CONTEXT.Event()) as processes:
        assert has_happened.wait(TIMEOUT)
        assert exit_codes(processes, 10) == [1, 1, 1, -signal.SIGKILL]


@pytest.mark.slow
def test_a_rank_that_hangs_ends_the_others_at_the_timeout():
    with job(4, train_until, hang, Layout(2, 2), 5, has_happened := CONTEXT.Event()) as processes:
        assert has_happened.wait(TIMEOUT)
        assert exit_codes(processes[:VICTIM], 2) == [None] * 3
        assert exit_codes(processes[:VICTIM], 13) == [1] * 3


def raise_inside_the_loop(has_happened):
    for output in models.sharded(NAME, Layout(2, 2)).train()(**models.labelled(NAME)):
        if dist.get_rank() == VICTIM:
            has_happened.set()
            raise KeyError("a fault in the caller's code")
        output.loss.backward()


def test_an_exception_inside_the_micro_batch_loop_on_one_rank_ends_the_job():
    with job(4, raise_inside_the_loop, has_happened := CONTEXT.Event()) as processes:
        assert has_happened.wait(TIMEOUT)
        assert exit_codes(processes, 10) == [1] * 4
