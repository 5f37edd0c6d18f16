"""Direct preference optimization."""

from typing import Any

from oslo.compat.trl_private import DpoHooks
from oslo.integrations.trl.mixin import TrlMixin


class DPOTrainer(TrlMixin, DpoHooks):
    """`trl.DPOTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    loss_mean_over = "rows"

    def needs_reference(self, arguments: dict[str, Any]) -> bool:
        return arguments.get("ref_model") is None
