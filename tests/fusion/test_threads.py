"""A fused model is as safe under threads as a plain one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import models
from tests.support.compare import assert_same

JOBS = {
    "loss": lambda model, name: model(**models.labelled(name), output_logits=False).loss,
    "logits": lambda model, name: model(**models.tokens(side="right")).logits,
    "tokens": lambda model, name: model.generate(**models.tokens(side="left"), max_new_tokens=4, do_sample=False),
}


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
@pytest.mark.parametrize("other", JOBS)
def test_a_call_in_the_middle_of_another_threads_loss_gets_the_answer_that_it_gets_alone(name, other):
    model = models.drop_in(name).fuse().eval()
    alone = [JOBS[job](model, name) for job in ("loss", other)]
    first, meanwhile = threading.current_thread(), []

    def interrupt(*_):
        if threading.current_thread() is first:
            with ThreadPoolExecutor(1) as second:
                meanwhile.append(second.submit(JOBS[other], model, name).result())

    model.base_model.register_forward_hook(interrupt)
    assert_same([[JOBS["loss"](model, name), *meanwhile]], alone, tolerance=0)


def test_threads_that_run_at_once_get_the_answers_that_they_get_alone():
    name = "LlamaForCausalLM"
    model = models.drop_in(name).fuse().eval()
    run = torch.no_grad()(lambda job: JOBS[job](model, name))
    with ThreadPoolExecutor(3) as threads:
        assert_same([list(threads.map(run, [*JOBS] * 8))], list(map(run, JOBS)) * 8, tolerance=0)
