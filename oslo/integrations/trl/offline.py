"""The trainers that learn from given completions: supervised fine-tuning, preferences, and reward models."""

import copy
from typing import Any

import trl
from torch import Tensor, nn

from oslo.compat.fields import overriding
from oslo.compat.trl_private import PrecomputeHooks, with_substitutes
from oslo.compat.wrapped import model_in
from oslo.distributed.mesh import Mesh
from oslo.integrations.trl.mixin import TrlMixin
from oslo.runtime import isolation


class SFTTrainer(TrlMixin, with_substitutes(trl.SFTTrainer)):  # type: ignore[misc]
    """`trl.SFTTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    args: trl.SFTConfig

    def prepare_arguments(self, arguments: dict[str, Any], mesh: Mesh | None) -> None:
        if self.substitutes and (option := _packing_option(arguments.get("args"))):
            isolation.require(model_in(arguments["model"]), option)

    def weights_tokens_equally(self) -> bool:
        return self.args.loss_type == "nll" and type(self).compute_loss is trl.SFTTrainer.compute_loss


def _packing_option(args: Any) -> str | None:
    """The one that puts records that must not see each other in a row. The "wrapped" strategy lets them."""
    if getattr(args, "packing_strategy", None) != "wrapped":
        for name in ("packing", "eval_packing"):
            if getattr(args, name, False):
                return name
    return "padding_free" if getattr(args, "padding_free", False) and args.per_device_train_batch_size > 1 else None


class DPOTrainer(TrlMixin, PrecomputeHooks, with_substitutes(trl.DPOTrainer)):  # type: ignore[misc]
    """`trl.DPOTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    shares_prompts = True
    loss_mean_over = "rows"

    def needs_reference(self, arguments: dict[str, Any]) -> bool:
        return arguments.get("ref_model") is None


class KTOTrainer(TrlMixin, PrecomputeHooks, with_substitutes(trl.KTOTrainer)):  # type: ignore[misc]
    """`trl.KTOTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    loss_mean_over = "rows"

    def needs_reference(self, arguments: dict[str, Any]) -> bool:
        return arguments.get("ref_model") is None

    def prepare_arguments(self, arguments: dict[str, Any], mesh: Mesh | None) -> None:
        dataset = arguments.get("train_dataset")
        has_kl_term = getattr(arguments.get("args"), "loss_type", "kto") == "kto"
        if mesh is None or mesh.data.size == 1 or dataset is None or not has_kl_term:
            return
        if {"image", "images"} & set(next(iter(dataset), ())):
            raise ValueError(
                'With images, loss_type="kto" does not work on replicas: TRL pairs prompts and completions for the KL '
                'term within each one\'s batch. Use tensor ranks or stages alone, or loss_type="apo_zero_unpaired".'
            )


class RewardTrainer(TrlMixin, with_substitutes(trl.RewardTrainer)):  # type: ignore[misc]
    """`trl.RewardTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    loss_mean_over = "rows"

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """TRL logs the mean of the processes' accuracies and margins. A replica's counts once for each of its pairs."""
        if self._replica_count == 1:
            return super().compute_loss(model, inputs, *args, **kwargs)
        gather = self.accelerator.gather_for_metrics
        pairs = len(inputs["input_ids"]) // 2

        def gather_by_pair(value: Tensor) -> Tensor:
            is_mean = value.is_floating_point() and value.ndim == 0
            return gather(value.repeat(pairs) if is_mean else value)

        accelerator = copy.copy(self.accelerator)
        accelerator.gather_for_metrics = gather_by_pair
        with overriding(self, accelerator=accelerator):
            return super().compute_loss(model, inputs, *args, **kwargs)
