"""TRL's trainers for a model at any layout: `from oslo.trl import SFTTrainer, SFTConfig`. See docs/trainers.md."""

from oslo import extras
from oslo.compat.bitsandbytes import import_bitsandbytes_offline

extras.require("trl", "oslo.trl")
import_bitsandbytes_offline()  # which TRL and peft would import

from trl import DistillationConfig, DPOConfig, KTOConfig, RewardConfig, SFTConfig  # noqa: E402

from oslo.integrations.trl.distillation import DistillationTrainer  # noqa: E402
from oslo.integrations.trl.grpo import GRPOTrainer, RLOOTrainer  # noqa: E402
from oslo.integrations.trl.mixin import TrlMixin  # noqa: E402
from oslo.integrations.trl.offline import DPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer  # noqa: E402
from oslo.integrations.trl.online_config import GRPOConfig, RLOOConfig  # noqa: E402

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
    "TrlMixin",
]

# training_args.bin pickles the classes by this path, which must never change.
GRPOConfig.__module__ = RLOOConfig.__module__ = __name__
