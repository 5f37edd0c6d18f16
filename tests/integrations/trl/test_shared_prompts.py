"""A batch whose prompts are computed once has the scores and the gradients that TRL's head gives on the plain model."""

import warnings

import peft
import pytest
import torch
import transformers

import oslo
from oslo import call_context
from oslo.compat import trl_private
from oslo.integrations.trl.mixin import _add_scoring_head
from oslo.integrations.trl.shared_prompts import Packing
from oslo.runtime.losses.scoring_head import ScoringHead
from tests.inference import test_batching
from tests.integrations.trl import runs
from tests.integrations.trl.runs import Script
from tests.mixers import hybrids
from tests.support import compare, models
from tests.support.models import Layout
from tests.support.training import slow

OUTPUTS = ("log_probs", "entropy")
# Each row's prompt and the length of its completion. Two prompts have one length, one is shorter than a convolution,
# one has a single token and one a single answer. A truncated completion is masked whole.
PROMPTS = {"a": 9, "b": 9, "c": 3, "d": 1, "e": 6}
ROWS = [("a", 7), ("b", 2), ("c", 4), ("a", 1), ("d", 3), ("e", 5), ("b", 6), ("a", 0), ("c", 7), ("d", 2)]
COMPUTED = (8 + 8 + 2) + 5 + sum(length + 1 for _, length in ROWS)  # the shared prompts, "e", and the completions


def grpo_batch():
    generator = torch.Generator().manual_seed(0)
    prompts = {name: torch.randint(3, 50, (9,), generator=generator) for name in PROMPTS}
    columns = torch.arange(16)
    input_ids = torch.randint(3, 50, (len(ROWS), 16), generator=generator)
    input_ids[:, :9] = torch.stack([prompts[name] for name, _ in ROWS])
    mask = torch.stack([(columns >= 9 - PROMPTS[name]) & (columns < 9 + length) for name, length in ROWS])
    labels = input_ids.masked_fill(~mask | (columns < 9), -100)
    return {"input_ids": input_ids * mask, "attention_mask": mask.long(), "labels": labels}


def plain(kind):
    if kind == "gpt-oss":  # which has sinks and windows
        sizes = {**models.CONFIGS["llama"], "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 2}
        sizes |= {"vocab_size": 50, "num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 4}
        return test_batching.plain(transformers.GptOssConfig(**sizes)).train()
    if kind in test_batching.CONFIGS:
        return test_batching.plain(test_batching.CONFIGS[kind]).train()
    return hybrids.plain(kind, conv_bias=False) if kind == "lfm2_moe" else hybrids.plain(kind)


def scored(kind, layout, options):
    """The scores and the gradients; then how many tokens the embedding has read, and what oslo has said."""
    options = dict(options)
    fuses, has_adapter = options.pop("fused", True), options.pop("lora", False)
    model = plain(kind)
    if layout is None:
        trl_private.add_fused_lm_head(model, outputs=OUTPUTS)
    else:
        model = oslo.parallelize(model, **layout.arguments, **options)
        model = model.fuse() if fuses else model
        _add_scoring_head(ScoringHead(model, wanted=OUTPUTS), shares_prompts=True)
        model.activation_checkpointing_enable()
    if has_adapter:
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])
        (peft if layout is None else oslo).get_peft_model(model, lora)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data.fill_(0.1)

    read = []
    model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: read.append((*args, kwargs.get("input_ids"))[0].numel()), with_kwargs=True
    )
    routers = {"output_router_logits": True} if kind in ("experts", "qwen3_5_moe_text") else {}
    with warnings.catch_warnings(record=True) as said, call_context.using(returns_whole_batch=True):
        warnings.simplefilter("always")
        output = model(**grpo_batch(), **routers, fused_lm_head=True)
        weights = torch.linspace(-1, 1, len(ROWS))[:, None]
        loss = ((output.log_probs + 0.3 * output.entropy) * weights).sum() / 20
        (loss + output.aux_loss if routers else loss).backward()
    results = [output.log_probs.detach(), output.entropy.detach(), output.label_mask, compare.gradients(model)]
    results.append(output.aux_loss.detach() if routers else None)
    return results, read[-1], [str(one.message) for one in said if "computed anew" in str(one.message)]


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        ("qwen3_5_moe_text", Layout(2, 1), {}),
        ("experts", Layout(1, 2), {"micro_batch_size": 2}),
        slow("sliding window", Layout(2, 1), {"fused": False}),
        slow("sliding window", Layout(2, 1, sequence=True), {}),
        slow("llama", Layout(2, 1), {"lora": True}),
        slow("llama", Layout(1, 1, 2), {"fsdp": True}),
        slow("gpt2", Layout(1, 2), {"fused": False}),
        slow("gpt-oss", Layout(2, 1), {}),
        slow("gpt-oss", Layout(1, 2), {"fused": False}),
        slow("experts", Layout(1, 1, 2, expert=2), {}),
        slow("qwen3_5_moe_text", Layout(1, 2), {"fused": False}),
        slow("nemotron_h", Layout(2, 1), {}),
        slow("lfm2_moe", Layout(2, 1), {}),
        slow("kimi_linear", Layout(2, 1), {}),
    ],
    ids=str,
)
def test_the_scores_and_the_gradients_are_trls(ranks, kind, layout, options):
    results, read, notices = zip(*ranks.run(layout.size, scored, kind, layout, options), strict=True)
    assert not any(notices)
    compare.assert_same(results, scored(kind, None, options)[0])
    assert all(count == COMPUTED if layout.pipeline == 1 else count < COMPUTED for count in read)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "reason"),
    [("alibi", Layout(1, 2), "no position ids"), ("llama", Layout(1, 1, context=2), "context ranks")],
    ids=str,
)
def test_a_model_or_a_layout_that_cannot_says_so(ranks, kind, layout, reason):
    results, _, notices = zip(*ranks.run(layout.size, scored, kind, layout, {}), strict=True)
    assert all(reason in notice for (notice,) in notices)
    compare.assert_same(results, scored(kind, None, {})[0])


def test_a_row_with_a_gap_in_its_mask_is_not_rearranged():
    batch = grpo_batch()
    assert Packing(batch).batch["attention_mask"].sum() == batch["attention_mask"].sum()
    batch["attention_mask"][0, 4] = 0
    assert not Packing(batch).batch["input_ids"].numel()


@pytest.mark.parametrize("method", ["DPO", slow("GRPO"), slow("RLOO")])
def test_a_trainer_gives_the_model_one_row_in_each_pass(tmp_path, method):
    trainer = runs.trainer_for(Script(method).with_options(max_steps=1), "whole", runs.sources(), tmp_path)
    rows = []
    for model in (trainer.model, trainer.ref_model):
        model.base_model.register_forward_pre_hook(
            lambda _, args, kwargs: rows.append(len(kwargs["input_ids"])) if not kwargs.get("cache") else None,
            with_kwargs=True,
        )
    trainer.train()
    assert len(rows) >= 2 and set(rows) == {1}


def expert_loads(shares_prompts):
    model = oslo.parallelize(hybrids.plain("nemotron_h"), router_bias_rate=0.1)
    _add_scoring_head(ScoringHead(model), shares_prompts)
    model(**grpo_batch(), fused_lm_head=True)
    return model._placement.router_biases._loads.tolist()


@pytest.mark.slow
def test_an_experts_load_counts_each_copy_of_a_prompt(ranks):
    assert ranks.run(2, expert_loads, True) == ranks.run(2, expert_loads, False)
