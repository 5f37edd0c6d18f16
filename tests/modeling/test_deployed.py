"""`deployment=True`, against plain transformers in this process."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import transformers

import oslo
from tests.support import models
from tests.support.compare import assert_same, weights
from tests.support.serving import call, have_ended, wait_until

NAME = "GPT2LMHeadModel"
BATCH = models.tokens(3, 6, side="left")


def save_split(folder):
    models.sharded(NAME, models.Layout(1, 2)).save_pretrained_with_parallel(folder)


@pytest.fixture(scope="module")
def deployed(ranks, tmp_path_factory):
    ranks.run(2, save_split, folder := tmp_path_factory.mktemp("split"))
    with oslo.GPT2LMHeadModel.from_pretrained_with_parallel(folder, tensor_parallel_size=2, deployment=True) as model:
        yield model.fuse()
        pids = model.worker_pids
    assert have_ended(pids)
    with pytest.raises(RuntimeError, match="has been closed"):
        model(**BATCH)


@pytest.fixture(scope="module")
def plain():
    return models.plain(NAME).eval().requires_grad_(False)


def test_a_call_gives_the_usual_output(deployed, plain):
    batch = models.labelled(NAME, side="right")
    output, expected = deployed(**batch), plain(**batch)
    assert_same([[output.loss, output.logits]], [expected.loss, expected.logits])
    assert type(output) is type(expected) and output.cache is None and deployed.config.n_layer == 4
    assert_same([deployed(batch["input_ids"], return_dict=False)], (plain(batch["input_ids"]).logits,))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3, "no_repeat_ngram_size": 2, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 20},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row + 5, 50]},
    ],
    ids=["greedy", "beams", "sampling", "a lambda"],
)
def test_generate_is_plain_transformers_twice_in_a_row(deployed, plain, options):
    def twice(model, **more):
        torch.manual_seed(1)
        return [model.generate(**BATCH, max_new_tokens=8, **options, **more) for _ in range(2)]

    assert_same([twice(deployed, fused_no_repeat_ngram_blocking=True)], twice(plain))


class Recorded(transformers.generation.BaseStreamer):
    def __init__(self):
        self.seen, self.lock = [], threading.Lock()  # which cannot be pickled

    def put(self, value):
        self.seen.append(value.flatten().tolist())

    def end(self):
        self.seen.append("end")


def test_streamers_and_criteria_run_in_the_caller(deployed, plain):
    def streamed(model):
        streamer = Recorded()
        criteria = transformers.StoppingCriteriaList([lambda ids, scores: torch.tensor([len(streamer.seen) > 3])])
        model.generate(BATCH["input_ids"][:1], max_new_tokens=20, streamer=streamer, stopping_criteria=criteria)
        return streamer.seen

    assert streamed(deployed) == streamed(plain) and len(streamed(plain)) < 10


def test_threads_that_generate_at_once_each_get_the_answer_they_get_alone(deployed, plain):
    def generated(model, seed):
        return model.generate(**models.tokens(2, 4 + seed, seed, "left"), max_new_tokens=8)

    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(generated, [deployed] * 12, range(12)))
    assert_same([results], [generated(plain, seed) for seed in range(12)])


def test_a_bad_request_or_an_interrupt_raises_here_and_the_workers_carry_on(deployed, plain):
    class Interrupted(Recorded):
        def put(self, value):
            raise KeyboardInterrupt

    pids = deployed.worker_pids
    with pytest.raises(IndexError, match="input_ids contains 500"):
        deployed(torch.tensor([[500]]))
    with pytest.raises(IndexError):
        deployed(torch.ones(1, 40, dtype=torch.long))  # more than its positions
    with pytest.raises(ValueError, match="not used by the model"):
        deployed.generate(**BATCH, nonsense=1, streamer=(streamer := Recorded()))
    with pytest.raises(TypeError, match="cannot be sent to the workers"):
        deployed(**BATCH, extra=threading.Lock())
    with pytest.raises(ValueError, match="cannot take a cache"):
        deployed(**BATCH, cache=transformers.DynamicCache())
    with pytest.raises(KeyboardInterrupt):
        deployed.generate(**BATCH, max_new_tokens=20, streamer=Interrupted())
    assert_same([deployed.generate(**BATCH, max_new_tokens=3)], plain.generate(**BATCH, max_new_tokens=3))
    assert streamer.seen == ["end"] and deployed.worker_pids == pids


def test_large_tensors_take_no_shared_memory_and_nothing_listens_beyond_loopback(deployed):
    logits = deployed(torch.ones(6000, 32, dtype=torch.long), use_cache=False).logits
    assert logits.nbytes > 64 << 20 and not logits.is_shared()  # Docker's /dev/shm has 64 MB
    for worker in map(psutil.Process, deployed.worker_pids):
        assert not [mapped for mapped in worker.memory_maps() if mapped.path.startswith("/dev/shm/torch")]
        assert {connection.laddr.ip for connection in worker.net_connections()} == {"127.0.0.1"}


def test_it_saves(deployed, plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    deployed.save_pretrained_with_parallel("merged", save_with_merging=True)
    assert_same([weights(transformers.GPT2LMHeadModel.from_pretrained("merged"))], weights(plain))


@pytest.mark.slow
def test_a_killed_worker_fails_its_call_and_the_group_restarts(deployed, plain):
    pids, killed_at = deployed.worker_pids, []

    def kill(ids, scores):
        if not killed_at:
            os.kill(pids[1], signal.SIGKILL)
            killed_at.append(time.monotonic())
        return torch.tensor([False])

    with pytest.raises(ChildProcessError, match="restart"):
        deployed.generate(**BATCH, max_new_tokens=20, stopping_criteria=[kill])
    assert time.monotonic() - killed_at[0] < 30 and have_ended(pids)  # and not at the timeout of ten minutes
    assert_same([deployed.generate(**BATCH, max_new_tokens=3)], plain.generate(**BATCH, max_new_tokens=3))


def test_a_wrong_layout_is_refused_before_any_worker_starts(small_gpt2):
    with pytest.raises(ValueError, match="more than the model's 2 attention heads"):
        oslo.AutoModel.from_pretrained_with_parallel(small_gpt2, tensor_parallel_size=3, deployment=True)
    with pytest.raises(ValueError, match="Pass deployment=True to from_pretrained_with_parallel"):
        oslo.parallelize(models.plain(NAME), deployment=True)


@pytest.mark.slow
def test_the_flask_example_answers_and_its_workers_do_not_outlive_sigkill(small_gpt2, tmp_path):
    script = Path(__file__).parents[2] / "examples/flask_app.py"
    environment = os.environ | {"MODEL": str(small_gpt2), "PORT": "0", "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, script], env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"on (http://127[\d.:]+)", line)))
            status, answer = call(url, "/generate?text=Oslo+is")
            assert call(url, "/generate")[0] == 400
            workers = [child.pid for child in psutil.Process(process.pid).children()]
        finally:
            process.kill()
    wait_until(lambda: have_ended(workers), 20)
    assert len(workers) == 2 and not list(tmp_path.glob("oslo-*"))
    tokenizer, model = (
        auto.from_pretrained(small_gpt2) for auto in (oslo.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    tokens = model.generate(
        **tokenizer("Oslo is", return_tensors="pt"), max_new_tokens=24, num_beams=3, no_repeat_ngram_size=2
    )
    assert (status, answer) == (200, {"text": tokenizer.decode(tokens[0], skip_special_tokens=True)})
