"""`oslo.Trainer`, and the mixin that lets any subclass of `transformers.Trainer` train a parallel model."""

import functools
import inspect
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers import TrainingArguments

from oslo.compat import trainer_private
from oslo.compat.wrapped import model_in
from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh
from oslo.distributed.once import warn_once_for_job
from oslo.integrations import refusals, sharded_state
from oslo.integrations.parallel_trainer import ParallelTrainer
from oslo.integrations.placing import LayoutArguments, Placer
from oslo.integrations.refusals import check_known
from oslo.integrations.steps import ReplicaSteps
from oslo.parallel.data.engine import mesh_of


class ParallelTrainerMixin(transformers.Trainer):
    """Add it to a trainer's bases, in either order: `class MyTrainer(ParallelTrainerMixin, SomeTrainer)`.

    With a model that is not parallel it changes nothing. With a parallel one, a "device" is a replica, and
    `self.accelerator` counts, gathers and reduces over the replicas.

    Attributes:
        loss_mean_over: what an overridden `compute_loss` averages over, which decides each replica's weight in the
            global batch's loss. "tokens" are the labels that are not -100; a batch without labels goes by its rows.
        needs_even_batches: for a trainer that assumes the same number of records on every replica. The last batch of
            an epoch is then completed with records from the first, as accelerate does.
        known_arguments: fields of transformers' or TRL's configs that oslo does not know, and would refuse, but that
            the trainer's author has found to mean the same at every layout.
    """

    is_parallel_trainer: ClassVar[bool] = True
    loss_mean_over: Literal["tokens", "rows"] = "tokens"
    needs_even_batches: bool = False
    known_arguments: Collection[str] = ()
    _placer: Placer | None = None  # for the models of a `model_init`

    def create_accelerator_and_postprocess(self) -> None:
        if self.model is not None and _is_parallel(self.model):
            self._adopt(self.model)
        elif self.model is not None and Placer.is_for_every_trainer():
            raise ValueError(
                f"{type(self).__name__} takes no layout, so oslo run cannot parallelize its model. Derive it from "
                "oslo.Trainer, or for one of TRL's put oslo.trl.TrlMixin first among its bases."
            )
        super().create_accelerator_and_postprocess()

    def call_model_init(self, trial: Any = None) -> nn.Module:
        seed = torch.initial_seed()
        model = super().call_model_init(trial)
        if self._placer is not None:
            self._placer.place(model)
        if _is_parallel(model):
            torch.manual_seed(seed)  # sharding has set another, and the order of the records follows from it
            self.model = model
            self.create_accelerator_and_postprocess()
        return model

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint and not isinstance(self, ParallelTrainer):
            refusals.check_plain_resume(resume_from_checkpoint, str(self.args.output_dir))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _adopt(self, model: nn.Module) -> None:
        """Moves this trainer, and no other, to the class that handles a parallel model."""
        mesh = mesh_of(model)
        warn_once_for_job()
        refusals.check_arguments(self.args, model)
        sharded_state.follow_setting(self.args, model_in(model))
        trainer_private.detach_plugins(self.args)
        check_known(self.args, self.known_arguments)
        if self.loss_mean_over not in ("tokens", "rows"):
            raise ValueError(f'loss_mean_over must be "tokens" or "rows", not {self.loss_mean_over!r}.')
        if mesh.device.type == "cpu" and not self.args.use_cpu:
            trainer_private.move_to_cpus(self.args)
        trainer_private.use_one_device(self.args)
        refusals.check_processes(self.args, mesh)
        apply_timeout(self.args, mesh)
        if not isinstance(self, ParallelTrainer):
            own_class: type = type(self)
            self.__class__ = _parallel_class(own_class)


def _with_layout(init: Callable[..., None]) -> inspect.Signature:
    stock = inspect.signature(init)
    layout = inspect.Parameter("layout", inspect.Parameter.KEYWORD_ONLY, default=None)
    return stock.replace(parameters=[*stock.parameters.values(), layout])


class Trainer(ParallelTrainerMixin):
    """`transformers.Trainer` for a model at any layout. It takes the same arguments; see docs/trainers.md.

    Args:
        layout: the arguments of `from_pretrained_with_parallel`, and `fuse`, which is on by default. With it, `model`
            may be a name, which is loaded by slices and in fp32, or a plain model, which is parallelized in place.
    """

    def __init__(self, *args: Any, layout: LayoutArguments | None = None, **kwargs: Any) -> None:
        signature = inspect.signature(super().__init__)
        if "layout" in signature.parameters:  # a drop-in for one of TRL's is among the bases too
            super().__init__(*args, **kwargs, layout=layout)  # type: ignore[call-arg]
            return
        given = signature.bind(*args, **kwargs)
        model = given.arguments.get("model")
        self._placer = Placer.for_trainer(layout, given.arguments.get("args"))
        if self._placer is not None and isinstance(model, str):
            transformers.set_seed(getattr(given.arguments.get("args"), "seed", TrainingArguments.seed))
            given.arguments["model"] = self._placer.load(model)
        elif self._placer is not None and model is not None:
            self._placer.place(model, given.arguments.get("optimizers", (None,))[0])
        super().__init__(*given.args, **given.kwargs)

    __init__.__signature__ = _with_layout(transformers.Trainer.__init__)  # type: ignore[attr-defined]


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` for a model at any layout. It takes the same arguments, and `layout`."""


def apply_timeout(args: TrainingArguments, mesh: Mesh) -> None:
    """Sets `ddp_timeout` on the mesh's groups and the default one, as accelerate does on a group that it starts.

    Its default yields to a `timeout` from loading.
    """
    was_given_at_loading = mesh.timeout.total_seconds() != Layout.timeout
    if args.ddp_timeout == TrainingArguments.ddp_timeout and was_given_at_loading:
        return
    if not args.ddp_timeout > 0:
        raise ValueError(f"ddp_timeout must be a positive number of seconds, not {args.ddp_timeout!r}.")
    timeout = timedelta(seconds=args.ddp_timeout)
    mesh.set_timeout(timeout)
    assert dist.group.WORLD is not None
    dist.group.WORLD.set_timeout(timeout)


def _is_parallel(model: nn.Module) -> bool:
    return getattr(model_in(model), "mpu", None) is not None


@functools.cache
def _parallel_class(cls: type) -> type:
    """`ReplicaSteps` wraps all of the trainer's own methods, and `ParallelTrainer` is what their `super()` reaches."""
    return type(cls.__name__, (ReplicaSteps, cls, ParallelTrainer), {"__module__": cls.__module__})
