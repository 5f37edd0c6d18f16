"""TRL's trainers for a model at any layout: `from oslo.trl import SFTTrainer, SFTConfig`. See docs/trainers.md."""

from oslo import extras
from oslo.compat.bitsandbytes import import_bitsandbytes_offline

extras.require("trl", "oslo.trl")
import_bitsandbytes_offline()  # which TRL and peft would import

from trl import DPOConfig, SFTConfig  # noqa: E402

from oslo.integrations.trl.grpo import GRPOConfig, GRPOTrainer  # noqa: E402
from oslo.integrations.trl.mixin import TrlMixin  # noqa: E402
from oslo.integrations.trl.offline import DPOTrainer, SFTTrainer  # noqa: E402

__all__ = ["DPOConfig", "DPOTrainer", "GRPOConfig", "GRPOTrainer", "SFTConfig", "SFTTrainer", "TrlMixin"]

GRPOConfig.__module__ = __name__  # training_args.bin pickles the class by this path, which must never change
