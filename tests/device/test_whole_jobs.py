"""Each recipe, and TRL's trainers with their defaults, take a step at their real size on a simulated GPU.

None makes a tensor of (length, length), waits for the device more than docs/internals.md says, or has a peak that is
more than 15% from that of `oslo plan`.
"""

import os
import re
from collections import Counter
from unittest import mock

import datasets
import pytest
import torch

import oslo.trl
from oslo.inference import local
from oslo.inference.cache_size import CacheNeeds
from oslo.inference.flat_probe import prepare_for_flat_batches
from oslo.inference.flat_runner import FlatRunner
from oslo.inference.probes import RunnerChoice
from oslo.kernels import native
from oslo.mixers.flat.storage import WHOLE_CONTEXT
from oslo.planning import search
from oslo.planning.job import Choice, Workload
from oslo.training import TrainConfig, Trainer
from tests.device.whole_jobs import job_as_rank, relaying, watching
from tests.integrations.trl import runs
from tests.support import models
from tests.support.published import checkpoint_named, write_real_config
from tests.support.ranks import in_new_process
from tests.test_recipes import RECIPES, planned_gb


def documents(length, count, is_packed):
    """Three fill a packed row."""
    sizes = (
        [length // 2, length // 8, length - length // 2 - length // 8] if is_packed else [length, length, length - 9]
    )
    rows = (torch.ones(sizes[index % 3], dtype=torch.long) for index in range(3 * count))
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def step_of_recipe(config, rank, ranks, manifests=()):
    """Takes the manifests that the stage before has sent, and also returns this one's."""
    rows = config.train_micro_batch_size * config.gradient_accumulation_steps * config.dp_size
    with job_as_rank(rank, ranks), mock.patch("oslo.training.trainer.RunRecord"), relaying(manifests) as sent:
        model = config.build_model()
        trainer = Trainer(model, config, documents(config.max_seq_len, 2 * rows, config.packing), evaluators=[])
        with watching([model], {config.max_seq_len, config.max_seq_len // config.cp_size}) as habits:
            for step in range(2):  # the second has the optimizer's state
                trainer._stepper.take(step)
    return habits.squares, Counter(habits.places), habits.peak / 1e9, sent


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=() if "smollm2" in path.name else pytest.mark.slow) for path in RECIPES],
    ids=lambda path: path.stem,
)
def test_a_recipe(tmp_path, path):
    config = TrainConfig.from_file(path)
    gpus, gb = map(int, re.search(r"Planned for (\d+) x (\d+) GB", path.read_text()).groups())
    if checkpoint := checkpoint_named(config.model):
        write_real_config(checkpoint, tmp_path)
        config.model = str(tmp_path)
    # More micro-batches would take longer, and no more memory.
    config.gradient_accumulation_steps = min(config.gradient_accumulation_steps, 2)
    config.max_seq_len -= 16  # or some layers would be as wide as a row is long
    config.train_micro_batch_size = min(config.train_micro_batch_size, 3)
    peaks, manifests = [], ()
    for rank in range(0, gpus, gpus // config.pp_size):
        squares, waits, peak, manifests = in_new_process(step_of_recipe, config, rank, gpus, manifests)
        assert not squares
        assert [place.partition(":")[0] for place in waits] == (["expert.py"] if config.ep_size > 1 else [])
        peaks.append(peak)
    assert max(peaks) == pytest.approx(in_new_process(planned_gb, config, config.model, gpus, gb), rel=0.15)


def test_an_unfused_model_is_seen_to_make_a_mask_for_its_packed_rows(tmp_path):
    models.config_for("LlamaForCausalLM", max_position_embeddings=1000).save_pretrained(tmp_path)
    config = TrainConfig(model=str(tmp_path), peft_type="ALL", max_seq_len=1000, packing=True, fuse=False, dp_size=1)
    squares, *_ = in_new_process(step_of_recipe, config, 0, 1)
    assert squares


MEMORY = 141 * 10**9
PROMPT, COMPLETION = 200, 256  # TRL's default for the second
LENGTHS = {"SFT": 1000, "DPO": 1000, "GRPO": PROMPT + COMPLETION}  # by default the first two cut a row at 1024
WAITS = {method: {"batch.py: with_indices_on_host"} for method in LENGTHS}  # the Trainer has moved the batch
WAITS["SFT"] |= {"chunked_head.py: scaled"}
WAITS["GRPO"] |= {"rollouts.py: generate", "sampling_reference.py: sample_reference"}


def records(method):
    """Eight, of different lengths, of which the longest fills a row."""
    rest = LENGTHS[method] - PROMPT
    rows = [
        ("w5 " * (PROMPT - 9 * index), "w6 " * (rest - 13 * index), "w7 " * (rest - 17 * index)) for index in range(8)
    ]
    names = {"SFT": ["prompt", "completion"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}[method]
    return datasets.Dataset.from_list([dict(zip(names, row, strict=False)) for row in rows * 32])


def with_long_answers(trainer):
    """The engine runs, and ends each answer at once, as every unknown token counts as 1. Long ones take their place."""
    with mock.patch.object(native, "_is_simulating", False):  # its probe computes on the CPU
        prepare_for_flat_batches(trainer.model)
    local.choose_runner = lambda *_: RunnerChoice(FlatRunner, needs=CacheNeeds({WHOLE_CONTEXT: 1}))
    local._free_bytes = lambda model: 0.7 * MEMORY
    trainer.generation_config.eos_token_id = 1
    generate = trainer._generate_single_turn

    def lengthened(*args):
        answers, *others = generate(*args)
        return [[6] * (COMPLETION - 11 * index) for index in range(len(answers))], *others

    trainer._generate_single_turn = lengthened


def steps_of_trl(method, source, replicas, folder):
    os.environ["CI"] = "1"  # which turns TRL's telemetry off
    with job_as_rank(0, replicas):
        config = getattr(oslo.trl, f"{method}Config")(
            folder, max_steps=2, use_cpu=True, save_strategy="no", disable_tqdm=True
        )
        given = {"args": config, "train_dataset": records(method), "processing_class": runs.tokenizer()}
        given |= {"reward_funcs": runs.mean_id} if method == "GRPO" else {}
        layout = {"fsdp": True, "fsdp_param_dtype": torch.bfloat16} if replicas > 1 else {}
        trainer = getattr(oslo.trl, f"{method}Trainer")(source, **given, layout=layout)
        if method == "GRPO":
            with_long_answers(trainer)
        held = [trainer.model, *filter(None, [getattr(trainer, "ref_model", None)])]
        with watching(held, range(LENGTHS[method] - 128, LENGTHS[method] + 1)) as habits:
            trainer.train()
    return habits.squares, Counter(habits.own), habits.peak / 1e9


def planned_for_trl(method, source, replicas):
    of_mode = {"completion_len": COMPLETION, "num_generations": 8} if method == "GRPO" else {}
    job = Workload(source, replicas, MEMORY, LENGTHS[method], method.lower(), 8 * replicas, **of_mode)
    choice = Choice(1, 1, replicas, micro_batch=8 * job.rows_per_record, checkpointing=True, fsdp=replicas > 1)
    with search.Planner.of(search.outline(source, "bf16"), job.tuning) as planner:
        return search.estimate(planner.profiler, job, choice).memory.total / 1e9


@pytest.mark.slow
@pytest.mark.parametrize("method", LENGTHS)
@pytest.mark.parametrize(("name", "replicas"), [("Qwen/Qwen3-8B", 8), ("Qwen/Qwen3-0.6B", 1)])
def test_trls_defaults(tmp_path, name, replicas, method):
    write_real_config(checkpoint_named(name), tmp_path)
    squares, waits, peak = in_new_process(steps_of_trl, method, str(tmp_path), replicas, str(tmp_path / "run"))
    assert not squares and set(waits) <= WAITS[method]
    assert peak == pytest.approx(in_new_process(planned_for_trl, method, str(tmp_path), replicas), rel=0.15)
