"""What a tiny model computes: run once by plain transformers, and once on each rank of a layout."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

import oslo
from oslo.distributed.shard import Shard, local_shards, stored_buffers
from oslo.families import anatomy_of, verified
from oslo.families.tasks import IGNORED
from oslo.kernels import native
from oslo.modeling.classes import drop_in
from oslo.modeling.router_loss import SWITCH, is_wanted
from oslo.planning.shrink import VOCABULARY

ROWS, LENGTH, NEW_TOKENS = 3, 9, 4


@dataclass
class Outcome:
    loss: Tensor
    logits: Tensor
    gradients: dict[str, tuple[Shard | None, Tensor]]
    tokens: Tensor | None = None
    generated_logits: Tensor | None = None
    held: int = 0  # of the blocks' parameters
    kinds: set[str] = field(default_factory=set)  # the classes of the modules in its blocks
    kernels: set[str] = field(default_factory=set)  # the native ones that ran


def write_checkpoint(cls: Any, config: PreTrainedConfig, folder: Path) -> None:
    """With no zero bias or unit gain, and weights large enough that a wrong slice shows."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = cls(config)
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_gain), 0.1)
        for buffer in filter(Tensor.is_floating_point, stored_buffers(model).values()):
            buffer += 0.05 * torch.randn_like(buffer)
    model.save_pretrained(folder)


def _tokens(side: str) -> dict[str, Tensor]:
    ids = torch.randint(3, VOCABULARY // 2, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    ids[:, 3::2] = VOCABULARY - ids[:, 3::2]  # both ends of the vocabulary
    mask = (torch.arange(LENGTH) < LENGTH - 2 * torch.arange(ROWS)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask}


def _batch(model: PreTrainedModel) -> dict[str, Any]:
    config = model.config
    if model.main_input_name == "pixel_values":
        shape = ROWS, config.num_channels, config.image_size, config.image_size
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": images, "labels": torch.arange(ROWS) % config.num_labels}
    batch: dict[str, Any] = _tokens("right")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
    batch["labels"][1, 0] = IGNORED  # a count over shifted labels then differs from one over all
    return batch


def observe(model: Any, is_parallel: bool) -> Outcome:
    batch = _batch(model)
    model.train().zero_grad()
    native.launched.clear()
    if is_parallel:
        loss = oslo.forward_backward(model, **batch)
    else:
        (loss := model(**batch).loss).backward()
    shards = local_shards(model) if is_parallel else {}
    gradients = {
        name: (shards.get(p), (torch.zeros_like(p) if p.grad is None else p.grad).cpu())
        for name, p in model.named_parameters()
    }
    with torch.no_grad():
        outcome = Outcome(loss.detach().cpu(), model.eval()(**batch).logits.cpu(), gradients)
    if "attention_mask" in batch:  # what a padding position gives is nobody's concern
        outcome.logits = outcome.logits * batch["attention_mask"][..., None]
    if model.can_generate():
        options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0, "do_sample": False}
        options |= {SWITCH: False} if is_wanted(model, {}) else {}  # transformers' auxiliary loss fails with a cache
        made = model.generate(**_tokens("left"), **options, return_dict_in_generate=True, output_logits=True)
        outcome.tokens, outcome.generated_logits = made.sequences.cpu(), torch.stack(made.logits).cpu()
    blocks = anatomy_of(model).local_blocks
    outcome.held = sum(p.numel() for p in {p for block in blocks for p in block.parameters()})
    outcome.kinds.update(cls.__name__ for b in blocks for module in b.modules() for cls in type(module).__mro__)
    outcome.kernels |= native.launched
    return outcome


@torch.no_grad()
def isolates_documents(model: PreTrainedModel) -> bool:
    """Whether position ids that restart give each of two packed documents the logits that it has alone."""
    documents = _tokens("right")["input_ids"][:1].tensor_split([4], dim=1)
    positions = torch.cat([torch.arange(document.shape[1]) for document in documents])[None]
    try:
        packed = model.eval()(input_ids=torch.cat(documents, 1), position_ids=positions, use_cache=False).logits
        alone = torch.cat([model(input_ids=document, use_cache=False).logits for document in documents], 1)
    except Exception:  # it takes no position ids, or no tokens
        return False
    return bool((packed - alone).abs().max() <= 1e-5 * alone.abs().max())


def on_rank(
    cls: Any, folder: Path, layout: dict[str, Any], fusings: tuple[bool, ...], saved: Path | None, families: list[Any]
) -> list[Outcome]:
    """An outcome for each of `fusings`."""
    transformers.logging.set_verbosity_error()
    for family in families:
        oslo.register_family(family)
    with verified.checking(), warnings.catch_warnings(action="ignore"):
        model = drop_in(cls).from_pretrained_with_parallel(folder, micro_batch_size=2, **layout)
        if saved:
            model.save_pretrained_with_parallel(saved, save_with_merging=True)
        return [observe(model.fuse() if is_fused else model, True) for is_fused in fusings]
