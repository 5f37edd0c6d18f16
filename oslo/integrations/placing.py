"""A trainer's `layout`: loads a model's name by slices, or parallelizes the model that a script has built."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self, cast

import torch
from accelerate.hooks import remove_hook_from_submodules
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import AutoModelForCausalLM, PreTrainedModel, TrainingArguments

from oslo.checkpoint.hub import hub_options_in
from oslo.checkpoint.origin import origin_of
from oslo.compat import trainer_private
from oslo.compat.transformers_private import named_class
from oslo.compat.wrapped import model_in
from oslo.distributed.layout import SHORT_NAMES, Layout
from oslo.distributed.once import warn_once_for_job
from oslo.distributed.shard import local_shards
from oslo.integrations import sharded_state
from oslo.integrations.new_weights import draw_as_transformers
from oslo.modeling import configs
from oslo.modeling.adapted_source import has_adapter
from oslo.modeling.classes import counterpart, parallelize
from oslo.modeling.mixin import ParallelMixin
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.deepspeed import is_partitioned
from oslo.parallel.data.engine import mesh_of
from oslo.progress import announce

LayoutArguments = Mapping[str, Any]  # those of `from_pretrained_with_parallel`, and `fuse`

_LAYOUT_FIELDS = frozenset(field.name for field in fields(Layout))
_FOR_MODELS_IN_MEMORY = _LAYOUT_FIELDS | {"quantization_config", "quantize_experts"}
_ONLY_FOR_TRAINING = ("router_bias_rate", "offload_activations")


@dataclass(frozen=True)
class Placer:
    """Gives models one layout. Call its methods on every rank.

    Attributes:
        arguments: of `from_pretrained_with_parallel`.
        fuse: None fuses a model that can be fused.
    """

    arguments: dict[str, Any]
    fuse: bool | None
    _of_command: ClassVar[list[LayoutArguments]] = []

    @classmethod
    def of(cls, layout: LayoutArguments) -> Self:
        if not isinstance(layout, Mapping):
            raise TypeError(f'A layout must be a dict such as {{"tensor_parallel_size": 2}}, not {layout!r}.')
        arguments = dict(layout)
        fuse = arguments.pop("fuse", None)
        if not isinstance(fuse, bool | None):
            raise ValueError(f"In a layout, fuse must be True or False, not {fuse!r}.")
        if arguments.get("deployment"):
            raise ValueError("A trainer needs the weights in its own process. Leave deployment out of the layout.")
        return cls(arguments, fuse)

    @classmethod
    @contextmanager
    def for_every_trainer(cls, layout: LayoutArguments) -> Iterator[None]:
        """In the body every drop-in trainer has this layout, whose entries replace those of its own."""
        cls._of_command.append(layout)
        try:
            yield
        finally:
            cls._of_command.pop()

    @classmethod
    def is_for_every_trainer(cls) -> bool:
        return bool(cls._of_command)

    @classmethod
    def for_trainer(cls, layout: LayoutArguments | None, args: TrainingArguments | None) -> Self | None:
        """With the layout that the trainer's `fsdp` or `deepspeed` adds. None if the trainer has no layout."""
        if layout is None and not cls._of_command:
            return None
        own = cls.of({} if layout is None else layout)
        of_command = cls.of(cls._of_command[-1] if cls._of_command else {})
        arguments = own.arguments | of_command.arguments
        warn_once_for_job()
        if args is not None:
            trainer_private.detach_plugins(args)  # or transformers would build each model under ZeRO 3's zero.Init
            arguments = sharded_state.added_to(arguments, args)
        return cls(arguments, own.fuse if of_command.fuse is None else of_command.fuse)

    def for_frozen(self, *left_out: str) -> Self:
        """For another model, which is not trained: the same ranks, and nothing that describes the trained one."""
        kept = _LAYOUT_FIELDS.difference(_ONLY_FOR_TRAINING, left_out)
        arguments = {name: value for name, value in self.arguments.items() if name in kept}
        return replace(self, arguments=arguments, fuse=False if self.fuse is False else None)

    def load(self, name: str, architecture: type | None = None, **options: Any) -> Any:
        """Loads by TRL's rules: as the class that the config names, and in fp32 unless `options` have a dtype."""
        announce(f"Loading {name}")
        options.pop("device_map", None)  # the layout takes its place
        options = {"dtype": torch.float32, **options, **self.arguments}
        if architecture is None and not has_adapter(name, options):
            config = configs.read_config(name, hub_options_in(options), options.get("variant"), {})[0]
            architecture = named_class(config)
        generator_state = torch.get_rng_state()
        model = counterpart(architecture or AutoModelForCausalLM).from_pretrained_with_parallel(name, **options)
        if "seed" not in options and not is_peft_model(model) and origin_of(model).new_weights:
            draw_as_transformers(model, generator_state, bool(options.get("resize_token_embeddings")))
        self._fuse(model)
        return model

    def place(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        """Parallelizes a model in place, with its adapter and an optimizer of its parameters, unless it is parallel."""
        if getattr(model_in(model), "mpu", None) is not None:
            self._check_parallel(model_in(model))
            return
        if unusable := sorted(self.arguments.keys() - _FOR_MODELS_IN_MEMORY):
            raise ValueError(f"layout has {unusable[0]}, which is no layout argument for a model that is loaded.")
        if any(map(is_partitioned, model.parameters())):
            raise ValueError(
                "transformers has loaded this model under ZeRO 3, over all the processes. Give the trainer its name, "
                "load it before making the TrainingArguments, or use oslo run."
            )
        names = {} if optimizer is None else _names_by_parameter(model)
        if is_peft_model(model):
            from oslo.adapters.detached import adapter_detached  # and with it, peft

            with adapter_detached(model) as base:
                self._parallelize(base)
        else:
            self._parallelize(model)
        if optimizer is not None:
            _move_optimizer(optimizer, names, model)

    def _parallelize(self, model: Any) -> None:
        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"A layout needs a transformers model, or peft's around one, not {type(model).__name__}.")
        if hasattr(model, "peft_config"):
            raise ValueError(
                "This model has an adapter from transformers' add_adapter or load_adapter. With a layout, use "
                "peft.get_peft_model or peft.PeftModel.from_pretrained."
            )
        if vars(model).pop("hf_device_map", None):
            remove_hook_from_submodules(model)
        announce(f"Giving the {type(model).__name__} its layout")
        self._fuse(parallelize(model, **self.arguments))

    def _fuse(self, model: Any) -> None:
        if self.fuse is False:
            return
        try:
            model.fuse()
        except ValueError as error:
            if self.fuse:
                raise
            warnings.warn(f"The model runs unfused. {error}", stacklevel=1)

    def _check_parallel(self, model: ParallelMixin) -> None:
        mesh = mesh_of(model)
        sizes = (mesh.tensor.size, mesh.pipeline.size, mesh.context.size, mesh.expert.size)
        for name, actual in (*zip(SHORT_NAMES, sizes, strict=True), ("fsdp", model._has_fsdp)):
            if self.arguments.get(name, actual) != actual:
                raise ValueError(
                    f"The model is parallel already, with {name}={actual}, but the trainer's layout has "
                    f"{name}={self.arguments[name]}. Give the layout in one place."
                )


def _names_by_parameter(model: nn.Module) -> dict[Tensor, list[str]]:
    """A tied weight has several, of which a stage may keep any."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def _move_optimizer(optimizer: Optimizer, names: Mapping[Tensor, list[str]], model: nn.Module) -> None:
    """Gives it this rank's part of each parameter and of its state. `names` are those of the whole parameters."""
    by_name: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    if is_peft_model(model):  # whose prompt encoder has moved
        by_name = {name: tensor for name, (tensor, _) in cast(Any, model).by_whole_name().items()}
    shards, engine = local_shards(model_in(model)), engine_of(model)

    def part_of(value: Any, parameter: nn.Parameter) -> Any:
        shard = shards[parameter]
        if not isinstance(value, Tensor) or value.shape != shard.shape:
            return value
        state = torch.zeros_like(parameter, dtype=value.dtype)
        shard.take(value, engine.stored_value(state))
        return state

    for group in optimizer.param_groups:
        group.pop("param_names", None)
        wholes, group["params"] = group["params"], []
        for whole in wholes:
            if whole not in names:  # not the model's
                group["params"].append(whole)
                continue
            state = optimizer.state.pop(whole, {})
            own = next((by_name[name] for name in names[whole] if name in by_name), None)
            if own is not None:  # or another stage has it
                group["params"].append(own)
                if state:
                    optimizer.state[own] = {key: part_of(value, own) for key, value in state.items()}
