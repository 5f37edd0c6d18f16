"""Opens the `training_args.bin` of an older GRPO checkpoint, which names its config's class by a path below this."""

import sys

from oslo import trl

# Importing a dotted name imports this module first, and then finds the rest here.
sys.modules[f"{__name__}.trl"] = sys.modules[f"{__name__}.trl.grpo_config"] = trl
