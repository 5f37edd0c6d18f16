"""Supervised fine-tuning."""

import trl

from oslo.compat.trl_private import with_substitutes
from oslo.integrations.trl.mixin import TrlMixin


class SFTTrainer(TrlMixin, with_substitutes(trl.SFTTrainer)):  # type: ignore[misc]
    """`trl.SFTTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    def weights_tokens_equally(self) -> bool:
        return self.args.loss_type == "nll" and type(self).compute_loss is trl.SFTTrainer.compute_loss
