"""The types of TRL's losses that oslo knows, and how each adds up over replicas."""

from typing import Any, NamedTuple

import trl
from transformers import Trainer

from oslo.compat import trl_private


class LossTypes(NamedTuple):
    """The values of one config's `loss_type`."""

    additive: tuple[str, ...]  # the global batch's loss is a weighted mean of the replicas' own
    coupled: tuple[str, ...] = ()  # a row's term depends on the other rows of the batch


LOSS_TYPES = {
    trl.SFTConfig: LossTypes(("nll", "dft")),
    trl.DPOConfig: LossTypes(
        (
            *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
            *("apo_zero", "apo_down", "discopop", "udpo"),
        ),
        ("sft", "aot", "aot_unpaired"),
    ),
    trl.GRPOConfig: LossTypes(("grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"), ("bnpo",)),
    trl.KTOConfig: LossTypes(("apo_zero_unpaired",), ("kto",)),
}


def _known(config: Any) -> LossTypes | None:
    return next((types for cls, types in LOSS_TYPES.items() if isinstance(config, cls)), None)


def _chosen(config: Any) -> list[str]:
    return [config.loss_type] if isinstance(config.loss_type, str) else config.loss_type


def check_types(config: Any, trainer_class: type) -> None:
    """A subclass with a loss of its own may have types of its own too."""
    known = _known(config)
    if known is None or not trl_private.has_trls_loss(trainer_class):
        return
    names = (*known.additive, *known.coupled)
    for name in _chosen(config):
        if name not in names:
            raise ValueError(
                f"oslo does not know loss_type={name!r}, and so cannot tell how it adds up over the ranks. "
                f"Use one of {', '.join(names)}."
            )


def needs_global_batch(trainer: Trainer) -> bool:
    known = _known(trainer.args)
    if known is None:
        return False
    has_entropy_bonus = getattr(trainer, "entropy_coef", 0) or getattr(trainer, "use_adaptive_entropy", False)
    return bool(has_entropy_bonus) or any(name in known.coupled for name in _chosen(trainer.args))
