"""Makes the routers' loss that a model returns the global batch's. With stages, `RouterLoss` does that itself."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo.nested import edited
from oslo.parallel.data.engine import mesh_of
from oslo.runtime.losses import router_loss


def balancing_over_replicas(model: PreTrainedModel) -> AbstractContextManager[Any]:
    """For a trainer's step, whose call context has the `replica_share`."""
    mesh = mesh_of(model)
    if mesh.data.size == 1 or mesh.pipeline.size > 1:
        return nullcontext()
    return model.register_forward_hook(_with_global_loss, with_kwargs=True)


def _with_global_loss(model: PreTrainedModel, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    is_generating = not torch.is_grad_enabled() and kwargs.get("labels") is None
    has_trls_head = kwargs.get("fused_lm_head")  # whose loss is global already
    if is_generating or has_trls_head or not router_loss.is_wanted(model, kwargs):
        return output
    if not isinstance(output, ModelOutput):
        raise ValueError("With replicas, the routers' loss needs the model's output by name. Leave return_dict out.")
    if not any(name.endswith("aux_loss") and isinstance(value, Tensor) for name, value in output.items()):
        return output
    if not router_loss.has_usual_loss(model):
        raise ValueError(
            f"oslo does not know {type(model).__name__}'s auxiliary loss, so each replica would have its own. Set "
            f"config.{router_loss.SWITCH} = False, or use one replica."
        )

    aux_loss = router_loss.loss_of(model, output["router_logits"], kwargs.get("attention_mask"))
    if output.get("loss") is None:
        return edited(output, aux_loss=aux_loss)
    loss = output["loss"] + router_loss.coefficient_of(model) * (aux_loss - output["aux_loss"])
    return edited(output, loss=loss, aux_loss=aux_loss)
