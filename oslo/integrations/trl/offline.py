"""The trainers that learn from given completions: supervised fine-tuning, and direct preference optimization."""

from typing import Any

import trl

from oslo.compat.trl_private import DpoHooks, with_substitutes
from oslo.integrations.trl.mixin import TrlMixin


class SFTTrainer(TrlMixin, with_substitutes(trl.SFTTrainer)):  # type: ignore[misc]
    """`trl.SFTTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    args: trl.SFTConfig

    def weights_tokens_equally(self) -> bool:
        return self.args.loss_type == "nll" and type(self).compute_loss is trl.SFTTrainer.compute_loss


class DPOTrainer(TrlMixin, DpoHooks):
    """`trl.DPOTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    loss_mean_over = "rows"

    def needs_reference(self, arguments: dict[str, Any]) -> bool:
        return arguments.get("ref_model") is None
