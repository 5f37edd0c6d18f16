"""What TRL's trainers share on a parallel model: oslo's head, adapters and reference model in place of TRL's."""

import copy
import functools
import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import trl
from accelerate.utils import is_peft_model
from peft import PeftConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo import call_context
from oslo.adapters.attach import get_peft_model
from oslo.compat import trl_private
from oslo.compat.trl_private import FusedOutput
from oslo.compat.wrapped import model_in
from oslo.distributed.collectives import failing_together
from oslo.distributed.mesh import Mesh
from oslo.integrations.checkpoints import read_weights
from oslo.integrations.mixin import ParallelTrainerMixin, apply_timeout
from oslo.integrations.placing import LayoutArguments
from oslo.integrations.trl import reference, refusals
from oslo.integrations.trl.global_batch import check_types, loss_of_global_batch, needs_global_batch
from oslo.integrations.trl.placing import PlacedModels
from oslo.integrations.trl.shared_prompts import PromptSharing
from oslo.kernels import native
from oslo.modeling.mixin import ParallelMixin
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.engine import mesh_of
from oslo.runtime.losses import router_loss
from oslo.runtime.losses.scoring_head import ScoringHead, score_tokens
from oslo.runtime.state import ParallelModel

_REFERENCE_FOLDER = "reference"  # in a checkpoint
_NEED_TRLS_HEAD = ("cast_lm_head_to_fp32", "use_vllm", "activation_offloading")


class TrlMixin(trl_private.TrlHooks, ParallelTrainerMixin):
    """Put it directly before TRL's class among a trainer's bases: `class MyTrainer(TrlMixin, SomeTrlTrainer)`.

    Attributes:
        substitutes: the functions that TRL's methods call in place of their own, by TRL's names for those. It is
            empty for a model that is neither parallel nor fused.
        shares_prompts: whether rows of a batch may have one prompt, which is then computed once.
    """

    substitutes: dict[str, Callable[..., Any]]
    shares_prompts = False
    ref_model: ParallelMixin  # TRL's, in a trainer that has `sync_ref_model`

    def __init__(
        self,
        *args: Any,
        layout: LayoutArguments | None = None,
        teacher_layout: LayoutArguments | None = None,
        **kwargs: Any,
    ) -> None:
        """Takes TRL's arguments.

        Args:
            layout: the arguments of `from_pretrained_with_parallel`, and `fuse`, which is on by default. A model's name
                is then loaded by slices, and a plain one is parallelized. Reference, reward and teacher models follow.
            teacher_layout: the same for teachers, in place of the policy's.
        """
        arguments = dict(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        placed = PlacedModels(self, arguments, layout, teacher_layout)
        model = model_in(arguments["model"])
        self.substitutes = {}
        self._replica_count = 1 if model is None or model.mpu is None else model.mpu.data.size
        if model is not None and (model.mpu is not None or model._fuses_head or model._replaced_classes):
            self.substitutes = {
                "add_fused_lm_head": self._add_head,
                "get_peft_model": get_peft_model,
                "create_model_from_path": lambda *_, **__: reference.frozen_copy(model),
            }
        if model is not None and model.mpu is not None:
            refusals.check_trainer(type(self), model)
            refusals.check_arguments(arguments, model)
            check_types(arguments.get("args"), type(self))
            _apply_timeouts(arguments, model)
            self._prepare_parallel(arguments, model)
        self.prepare_arguments(arguments, model.mpu if model is not None else None)
        placed.hand_over(arguments, self.substitutes)
        trl_private.init_with_substitutes(super().__init__, self.substitutes)(**arguments)
        self.finish_setup()

    def prepare_arguments(self, arguments: dict[str, Any], mesh: Mesh | None) -> None:
        """A trainer's own changes to its arguments and `substitutes`. `mesh` is None unless the model is parallel."""

    def finish_setup(self) -> None:
        """Runs after TRL's `__init__`."""

    def needs_reference(self, arguments: dict[str, Any]) -> bool:
        """Whether the trainer has to find a reference policy by itself."""
        return False

    def weights_tokens_equally(self) -> bool:
        """Whether the loss is a multiple of the sum of the log-probabilities."""
        return False

    def run_loss(self, loss: trl_private.Loss, model: nn.Module, inputs: Any) -> Any:
        share = call_context.current.replica_share
        if share is None or not needs_global_batch(self):
            return loss(self, model, inputs)
        return loss_of_global_batch(loss, self, model, inputs, share)

    def arguments_for_dataset(self, args: Any) -> Any:
        """KTO pairs each prompt with another completion of its batch, which is the global one."""
        if isinstance(args, trl.KTOConfig):
            args = copy.copy(args)
            args.per_device_train_batch_size *= self._replica_count
        return args

    def _prepare_parallel(self, arguments: dict[str, Any], model: ParallelModel) -> None:
        self.substitutes |= {"get_peft_model": _with_adapter, "hash_module": self._digest}
        config = arguments.get("args")
        if config is not None and config.ddp_find_unused_parameters is None:
            config.ddp_find_unused_parameters = False  # TRL would set it for an image tower, which stages refuse
        adapted = arguments["model"]
        if not is_peft_model(adapted) or arguments.get("peft_config") is not None:
            return
        refusals.check_head(model)
        if self.needs_reference(arguments):
            # TRL would add a second adapter to an adapted model. It adds none to one that it has adapted itself.
            arguments["model"] = model
            arguments["peft_config"] = adapted.active_peft_config
            self.substitutes["get_peft_model"] = lambda *_: adapted
            starting_adapter = reference.StartingAdapter(adapted)
            self.substitutes["use_adapter"] = lambda *_, **__: starting_adapter.in_use()

    def _digest(self, model: ParallelModel) -> str:
        is_parallel = getattr(model, "mpu", None) is not None
        return reference.weights_digest(model) if is_parallel else trl_private.hash_module(model)

    def _add_head(
        self,
        model: ParallelModel,
        temperature: float = 1.0,
        cast_lm_head_to_fp32: bool = False,
        outputs: tuple[str, ...] = (),
    ) -> None:
        """Takes the arguments of TRL's `add_fused_lm_head`, for the policy or the reference model."""
        add_trls_head = partial(trl_private.add_fused_lm_head, model, temperature, cast_lm_head_to_fp32, outputs)
        option = next((name for name in _NEED_TRLS_HEAD if getattr(self.args, name, False)), None)
        if getattr(model, "mpu", None) is None and not getattr(model, "_fuses_head", False):
            add_trls_head()
        elif option is not None and model.mpu is None:
            native.warn_of_fallback(f"{option} needs TRL's own language-model head")
            add_trls_head()
        else:
            # With stages, every micro-batch would hold a gradient of the head's weight until its backward pass.
            has_stages = model.mpu is not None and model.mpu.pipeline.size > 1
            expects_equal_weights = self.weights_tokens_equally() and not has_stages
            _add_scoring_head(ScoringHead(model, temperature, outputs, expects_equal_weights), self.shares_prompts)

    # With `sync_ref_model` the reference model changes as the run goes, so a parallel model's checkpoints hold it.

    def write_optimizer(self, folder: Path) -> None:
        super().write_optimizer(folder)  # type: ignore[misc]  # `ParallelTrainer`'s, which joins at run time
        if getattr(self.args, "sync_ref_model", False):
            self.ref_model.save_pretrained_with_parallel(folder / _REFERENCE_FOLDER)

    def read_optimizer(self, folder: Path) -> None:
        super().read_optimizer(folder)  # type: ignore[misc]
        if getattr(self.args, "sync_ref_model", False) and not self.args.save_only_model:
            with failing_together(mesh_of(self.ref_model).world):
                read_weights(self.ref_model, engine_of(self.ref_model), folder / _REFERENCE_FOLDER)()


def _apply_timeouts(arguments: dict[str, Any], model: ParallelModel) -> None:
    """Before TRL's `__init__`, in which the other ranks wait while the first prepares the data."""
    config = arguments.get("args")
    for mesh in (model.mpu, getattr(arguments.get("ref_model"), "mpu", None)):
        if config is not None and mesh is not None:
            apply_timeout(config, mesh)


def _with_adapter(model: ParallelModel, peft_config: PeftConfig) -> nn.Module:
    adapted = get_peft_model(model, peft_config)
    refusals.check_head(model)
    return adapted


def _add_scoring_head(head: ScoringHead, shares_prompts: bool) -> None:
    """Answers TRL's `model(..., fused_lm_head=True)` with `head`, through the model's own checks and stages.

    It wraps the `forward` of `head.model`, as TRL does. Other calls stay as they are.
    """
    model = head.model
    own_forward = model.forward
    sharing = PromptSharing(model) if shares_prompts else None

    @functools.wraps(type(model).forward)  # `generate` and the Trainer read the signature
    def forward(self: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **batch: Any) -> Any:
        if not fused_lm_head:
            return own_forward(*args, **batch)
        for name in ("support_ids", "score_ids"):
            if batch.pop(name, None) is not None:
                raise ValueError(f"oslo's head does not take {name}. Call the model for its logits, and index those.")
        count = batch.pop("num_items_in_batch", None)
        coefficient = batch.pop("router_aux_loss_coef", None)
        score = partial(_score, partial(own_forward, *args), head)
        return _with_loss(self, score(batch) if sharing is None else sharing.score(score, batch), count, coefficient)

    model.forward = MethodType(forward, model)


def _score(forward: Callable[..., Any], head: ScoringHead, batch: dict[str, Any]) -> dict[str, Tensor]:
    """The fields of TRL's output. Its `aux_loss` has one formula for any mixture, whether or not the model has one."""
    model = head.model
    mesh = getattr(model, "mpu", None)
    has_stages = mesh is not None and mesh.pipeline.size > 1  # which compute that loss for any head
    if has_stages or not router_loss.is_wanted(model, batch):
        return dict(score_tokens(forward, head, batch))

    score = partial(score_tokens, forward, head, {**batch, router_loss.SWITCH: False})
    scores, router_logits = router_loss.with_router_logits(model, score)
    return {**scores, "aux_loss": router_loss.loss_of(model, router_logits, batch.get("attention_mask"))}


def _with_loss(
    model: PreTrainedModel, fields: dict[str, Tensor], count: Tensor | int | None, coefficient: float | None
) -> Any:
    """TRL's output, whose `loss` is the mean negative log-likelihood plus the experts' weighted `aux_loss`."""
    if count is None:
        count = fields["label_mask"].sum().clamp(min=1)
    loss = -fields["log_probs"].sum() / count
    if "aux_loss" in fields:
        if coefficient is None:
            coefficient = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        loss = loss + coefficient * fields["aux_loss"]
    return FusedOutput(**{**fields, "loss": loss})
