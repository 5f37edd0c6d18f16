"""Each field of the Trainer's arguments means what it means in one process, or is refused."""

import dataclasses
import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import oslo
from oslo.compat.torch_private import group_timeout
from oslo.training import Lomo
from tests.integrations import runs
from tests.integrations.runs import LLAMA, Script
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout

TENSOR, REPLICAS = Layout(2, 1), Layout(1, 1, 2)
SHORT = Script().with_arguments(max_steps=4)
slow = pytest.mark.slow


def with_a_new_field(module, value, folder):
    """The arguments are of a class in that module, which has one more field."""
    fields = [("new_penalty", float, 0.0)]
    cls = dataclasses.make_dataclass("LaterArguments", fields, bases=(oslo.TrainingArguments,))
    cls.__module__ = module
    model = models.sharded(LLAMA, Layout(1, 1), num_hidden_layers=1)
    checked = type("Checked", (oslo.Trainer,), {"known_arguments": ["new_penalty"]})
    return [error_from(trainer, model, cls(str(folder), new_penalty=value)) for trainer in (oslo.Trainer, checked)]


def test_a_field_that_a_later_release_adds_is_refused_once_it_is_set(ranks, tmp_path):
    ((refused, checked),) = ranks.run(1, with_a_new_field, "transformers.training_args", 0.5, tmp_path)
    assert "does not know LaterArguments's new_penalty" in refused and checked == "no error"
    assert ranks.run(1, with_a_new_field, "transformers.training_args", 0.0, tmp_path) == [["no error"] * 2]
    assert ranks.run(1, with_a_new_field, "my_script", 0.5, tmp_path) == [["no error"] * 2]


def timeouts(folder, loading, **arguments):
    model = oslo.parallelize(models.plain(LLAMA), fsdp=True, **loading)
    oslo.Trainer(model, oslo.TrainingArguments(str(folder), **arguments))
    groups = [model.mpu.data.group, model.mpu.tensor.group, model.mpu.world.group]
    return {group_timeout(group).total_seconds() for group in groups}, group_timeout(dist.group.WORLD).total_seconds()


def test_ddp_timeout_reaches_every_group_and_its_default_yields_to_one_from_loading(ranks, tmp_path):
    assert ranks.run(2, timeouts, tmp_path, {}, ddp_timeout=7200) == [({7200}, 7200)] * 2
    assert ranks.run(2, timeouts, tmp_path, {}) == [({1800}, 1800)] * 2
    assert [own for own, _ in ranks.run(2, timeouts, tmp_path, {"timeout": 120})] == [{120}] * 2


def waits_for_a_late_stage(folder):
    model = oslo.parallelize(models.plain(LLAMA), pipeline_parallel_size=2, timeout=4)
    trainer = runs.trainer_for(Script().with_arguments(max_steps=1, ddp_timeout=100), Layout(1, 2), folder, model)
    if model.mpu.is_pipeline_first_stage():
        pause = iter([5])
        model.model.layers[1].register_forward_pre_hook(lambda *_: time.sleep(next(pause, 0)))
    return trainer.train().global_step


@slow
def test_a_stage_then_waits_for_longer_than_it_was_loaded_to(ranks, tmp_path):
    assert ranks.run(2, waits_for_a_late_stage, tmp_path) == [1, 1]


def largest_noise(layout, folder, is_flattened):
    """Of the first step. The second replica's rows are the shorter ones."""
    rows = [{"input_ids": [5] * length, "labels": [5] * length} for length in (16, 9, 9, 9, 4, 4, 4, 4)]
    collator = transformers.DataCollatorWithFlattening() if is_flattened else runs.collate
    if not is_flattened:
        rows = [{name: torch.tensor(ids) for name, ids in row.items()} for row in rows]
    script = Script(extras=lambda: {"train_dataset": rows, "data_collator": collator})
    script = script.with_arguments(max_steps=1, neftune_noise_alpha=5.0, train_sampling_strategy="sequential")
    trainer = runs.trainer_for(script, layout, folder)
    torch.nn.init.zeros_(trainer.model.get_input_embeddings().weight)
    seen = []
    trainer.model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].abs().max().item()))
    trainer.train()
    return max(seen)


@pytest.mark.parametrize(
    ("layout", "is_flattened"),
    [
        (Layout(1, 1, context=2), False),
        (REPLICAS, False),
        pytest.param(REPLICAS, True, marks=slow),
        pytest.param(Layout(2, 1, sequence=True), False, marks=slow),
        pytest.param(Layout(1, 1, 2, context=2), True, marks=slow),
    ],
    ids=str,
)
def test_neftunes_noise_is_scaled_by_the_global_batchs_rows(ranks, tmp_path, layout, is_flattened):
    bound = 5 / math.sqrt((59 if is_flattened else 16) * 36)
    stock = largest_noise(None, tmp_path, is_flattened)
    for noise in (stock, *ranks.run(layout.size, largest_noise, layout, tmp_path, is_flattened)):
        assert 0.97 * bound < noise <= bound * (1 + 1e-6)


def without_targets_on_the_second_replica():
    rows = runs.records(LLAMA, runs.TRAIN_RECORDS, 0)
    for row in rows[4:8]:
        row["labels"].fill_(-100)
    return {"train_dataset": rows, "compute_metrics": None}


def balanced(layout, folder, **loading):
    script = Script("Qwen3MoeForCausalLM", extras=without_targets_on_the_second_replica)
    script = script.with_arguments(max_steps=4, train_sampling_strategy="sequential")
    model = runs.load(script, layout, **loading)
    model.config.output_router_logits = True
    return runs.run(script, layout, folder, model=model)


@pytest.mark.parametrize(
    ("layout", "loading"),
    [
        (REPLICAS, {}),
        pytest.param(Layout(1, 1, 2, expert=2), {"fused": True}, marks=slow),
        pytest.param(Layout(1, 2, 2), {}, marks=slow),
        pytest.param(Layout(1, 2, 2, "zero_bubble"), {}, marks=slow),
        pytest.param(Layout(1, 1, 2, context=2), {"fsdp": True}, marks=slow),
    ],
    ids=str,
)
def test_the_routers_loss_is_the_global_batchs(ranks, tmp_path, layout, loading):
    results = ranks.run(layout.size, balanced, layout, tmp_path, **loading)
    runs.assert_close(results, [balanced(None, tmp_path / "stock")] * layout.size)
    runs.assert_close(runs.weights_in(tmp_path / "final"), runs.weights_in(tmp_path / "stock" / "final"))


def with_an_unknown_routers_loss(folder):
    model = runs.load(Script("Qwen3MoeForCausalLM"), REPLICAS)
    model.config.output_router_logits = True
    family = transformers.models.qwen3_moe.modeling_qwen3_moe
    with mock.patch.object(family, "load_balancing_loss_func", lambda logits, experts, k, mask: logits[0].mean()):
        return error_from(runs.trainer_for(SHORT, REPLICAS, folder, model).train)


def test_another_formula_for_it_is_refused_with_replicas(ranks, tmp_path):
    assert all("each replica would have its own" in one for one in ranks.run(2, with_an_unknown_routers_loss, tmp_path))


def with_an_idle_weight(layout, folder):
    model = models.plain(LLAMA)
    for block in model.model.layers:
        block.mlp.idle = torch.nn.Parameter(torch.ones(3))
    model = model if layout is None else oslo.parallelize(model, **layout.arguments)
    logs = runs.run(SHORT.with_arguments(activation_checkpointing=True), layout, folder, model=model)
    return logs, {bool((value == 1).all()) for name, value in model.named_parameters() if name.endswith("idle")}


@pytest.mark.parametrize("layout", [REPLICAS, pytest.param(Layout(1, 2, 2), marks=slow)], ids=str)
def test_an_idle_weight_stays_as_it_is_under_checkpointing_and_ddp(ranks, tmp_path, layout):
    results = ranks.run(layout.size, with_an_idle_weight, layout, tmp_path)
    logs, _ = with_an_idle_weight(None, tmp_path / "stock")
    runs.assert_close([found for found, _ in results], [logs] * layout.size)
    assert all(is_unchanged == {True} for _, is_unchanged in results)


def with_lomo(layout, folder):
    model = runs.load(SHORT, layout)
    before = [parameter.clone() for parameter in model.parameters()]
    script = dataclasses.replace(SHORT, extras=lambda: {"optimizers": (Lomo(model), None)})
    error = error_from(lambda: runs.trainer_for(script, layout, folder, model).train())
    return error, all(map(torch.equal, model.parameters(), before))


@pytest.mark.parametrize("layout", [REPLICAS, pytest.param(TENSOR, marks=slow)], ids=str)
def test_lomo_which_could_not_be_clipped_is_refused_before_a_weight_changes(ranks, tmp_path, layout):
    for error, is_unchanged in ranks.run(2, with_lomo, layout, tmp_path):
        assert "oslo.training.Trainer" in error and is_unchanged


def with_another_backend(folder):
    args = oslo.TrainingArguments(str(folder), use_cpu=True)
    args.ddp_backend = "mpi"
    return error_from(oslo.Trainer, models.sharded(LLAMA, TENSOR), args)


def test_a_backend_that_the_groups_do_not_have_is_refused(ranks, tmp_path):
    assert all('ddp_backend="mpi"' in error for error in ranks.run(2, with_another_backend, tmp_path))
