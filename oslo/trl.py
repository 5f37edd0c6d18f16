"""TRL's trainers for a model at any layout: `from oslo.trl import SFTTrainer, SFTConfig`. See docs/trainers.md."""

from oslo import extras

extras.require("trl", "oslo.trl")

from trl import DPOConfig, SFTConfig  # noqa: E402

from oslo.integrations.trl.dpo import DPOTrainer  # noqa: E402
from oslo.integrations.trl.grpo import GRPOTrainer  # noqa: E402
from oslo.integrations.trl.grpo_config import GRPOConfig  # noqa: E402
from oslo.integrations.trl.mixin import TrlMixin  # noqa: E402
from oslo.integrations.trl.sft import SFTTrainer  # noqa: E402

__all__ = ["DPOConfig", "DPOTrainer", "GRPOConfig", "GRPOTrainer", "SFTConfig", "SFTTrainer", "TrlMixin"]
