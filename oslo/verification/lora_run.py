"""Compares an adapter with the default targets on sharded ranks with the same one under peft in one process."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from oslo.distributed.random import seeded
from oslo.distributed.shard import Shard
from oslo.families import tiny, verified
from oslo.modeling.mixin import drop_in
from oslo.modeling.step import forward_backward
from oslo.modeling.trial import Outcome, differences, faults
from oslo.verification.check import Subject
from oslo.workers.pool import Pool


def lora_faults(subject: Subject, pool: Pool, layouts: Iterable[dict[str, Any]]) -> list[str]:
    """The quantities that differ at the first of the layouts at which any does. A model with a tower gets images."""
    text, images = subject.reference.inputs
    inputs = images or text
    assert inputs is not None
    expected = _under_peft(subject, inputs.batch)
    for layout in layouts:
        ranks = pool.run(_on_rank, subject.cls, subject.folder, layout, inputs.batch)
        outcomes = [outcome for outcomes in ranks for outcome in outcomes]
        wrong = faults(differences(outcomes, expected))
        if {shard.name for one in outcomes for shard in one.gradients} != {shard.name for shard in expected.gradients}:
            wrong.append("trained parameters")
        if wrong:
            return wrong
    return []


def _under_peft(subject: Subject, batch: dict[str, Any]) -> Outcome:
    """Saves an adapter in which no matrix is zero, and trains it for one batch."""
    import peft

    from oslo.adapters.targets import default_targets

    plain = subject.cls.from_pretrained(subject.folder / "tiny")
    with seeded(0, tiny.CPU):
        model: Any = peft.get_peft_model(plain, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **default_targets(plain)))
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for parameter in trained.values():
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(subject.folder / "adapter")
    loss = model.train()(**batch).loss
    loss.backward()
    return _outcome(model, batch, loss, {Shard(name, tuple(one.shape)): one for name, one in trained.items()})


def _on_rank(cls: type[PreTrainedModel], folder: Path, layout: dict[str, Any], batch: dict[str, Any]) -> list[Outcome]:
    """Unfused, and then fused."""
    from oslo.adapters.attach import load_peft_model

    outcomes = []
    with verified.checking(), warnings.catch_warnings(action="ignore"):
        base = drop_in(cls).from_pretrained_with_parallel(folder / "tiny", micro_batch_size=2, **layout)
        model = load_peft_model(base, folder / "adapter", is_trainable=True)
        named = model.by_whole_name().items()
        trained = {replace(shard, name=name): one for name, (one, shard) in named if one.requires_grad}
        for prepare in (model.train, model.fuse):
            prepare().train().zero_grad()
            outcomes.append(_outcome(model, batch, forward_backward(model, **batch), trained))
    return outcomes


def _outcome(model: Any, batch: dict[str, Any], loss: Tensor, trained: dict[Shard, Tensor]) -> Outcome:
    with torch.no_grad():
        logits = model.eval()(**batch).logits * batch["attention_mask"][..., None]
    gradients = {
        shard: torch.zeros_like(one) if one.grad is None else one.grad.clone() for shard, one in trained.items()
    }
    return Outcome(loss.detach(), logits, gradients)
