"""Everything of TRL's that oslo uses and TRL does not promise. tests/compat has a test for each use.

TRL's trainers have no hooks for the steps that assume a whole model on every rank. They call functions of their own
modules for them. `with_substitutes` runs TRL's methods as they are, but with other functions under those names, for
one trainer: TRL's modules and classes stay untouched.
"""

import copy
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import datasets
import trl
from torch import Tensor, nn
from trl.models import unwrap_model_for_generation
from trl.trainer import utils

from oslo.compat.fields import overriding

FusedOutput = utils.FusedCausalLMOutput
add_fused_lm_head = utils.add_fused_lm_head
create_model_from_path = utils.create_model_from_path
hash_module = utils.hash_module
pad = utils.pad
permute_sequence_dict = utils.permute_sequence_dict

# For each trainer: its methods, and the names in them that a trainer may substitute.
SUBSTITUTED: dict[type, dict[str, tuple[str, ...]]] = {
    trl.SFTTrainer: {"__init__": ("add_fused_lm_head", "get_peft_model", "create_model_from_path")},
    trl.DPOTrainer: {
        "__init__": ("add_fused_lm_head", "get_peft_model", "create_model_from_path", "hash_module"),
        "compute_ref_log_probs": ("use_adapter",),
        "_compute_loss": ("use_adapter",),
    },
    trl.KTOTrainer: {
        "__init__": ("add_fused_lm_head", "get_peft_model", "create_model_from_path", "hash_module"),
        "compute_ref_log_probs": ("use_adapter",),
        "_compute_loss": ("use_adapter",),
    },
    trl.RewardTrainer: {"__init__": ("get_peft_model", "create_model_from_path")},
    trl.DistillationTrainer: {
        "__init__": ("get_peft_model", "create_model_from_path", "set_seed"),
        "_generate_and_score_completions": ("gather_object", "pad"),
        "_generate_single_turn": ("unwrap_model_for_generation",),
        "_prepare_inputs": ("shuffle_sequence_dict",),
    },
    trl.GRPOTrainer: {
        "__init__": ("add_fused_lm_head", "get_peft_model", "create_model_from_path", "set_seed"),
        "_calculate_rewards": ("gather",),
        "_generate_and_score_completions": ("gather_object", "pad", "use_adapter"),
        "_generate_single_turn": ("unwrap_model_for_generation",),
        "_prepare_inputs": ("shuffle_sequence_dict",),
    },
    trl.RLOOTrainer: {
        "__init__": ("add_fused_lm_head", "get_peft_model", "create_model_from_path", "set_seed"),
        "_calculate_rewards": ("gather",),
        "_generate_and_score_completions": ("gather", "gather_object", "pad", "use_adapter"),
        "_generate_single_turn": ("unwrap_model_for_generation",),
        "_prepare_inputs": ("shuffle_sequence_dict",),
    },
}


def _with_globals(function: Any, names: Mapping[str, Any]) -> FunctionType:
    """A copy of the function that finds `names` before its module's own. Its decorators stay around it."""
    namespace = function.__globals__
    closure = function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        closure = tuple(
            CellType(_with_globals(inner, names)) if cell.cell_contents is inner else cell for cell in closure
        )
    else:
        namespace.setdefault("__warningregistry__", {})  # or each copy would give the same warning again
        namespace = {**namespace, **names}
    result = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _substituting(method: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    for name in names:
        if name not in inspect.unwrap(method).__code__.co_names:
            raise ImportError(
                f"TRL {trl.__version__}'s {method.__qualname__} does not call {name}, as oslo expects. "
                "Install the version of oslo's trl extra: pip install '.[trl]'"
            )

    @functools.wraps(method)
    def substituted(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = {name: self.substitutes[name] for name in names if name in self.substitutes}
        return (_with_globals(method, chosen) if chosen else method)(self, *args, **kwargs)

    return substituted


def with_substitutes(trainer_class: type) -> Any:
    """A subclass whose methods take the names in `SUBSTITUTED` from `self.substitutes`, where that has them."""
    methods = SUBSTITUTED[trainer_class].items()
    namespace = {method: _substituting(getattr(trainer_class, method), names) for method, names in methods}
    return type(trainer_class.__name__, (trainer_class,), {**namespace, "takes_substitutes": True})


def init_with_substitutes(init: Any, substitutes: Mapping[str, Any]) -> Callable[..., None]:
    """The same for the bound `__init__` of any other trainer of TRL's. One that is not TRL's stays as it is."""
    trainer = init.__self__
    if not substitutes or hasattr(trainer, "takes_substitutes") or not init.__module__.startswith("trl."):
        return init
    return MethodType(_with_globals(init.__func__, substitutes), trainer)


def gathers_over_processes(trainer_class: type) -> bool:
    """Whether TRL's code for this trainer passes by its accelerator, with accelerate's functions for all processes."""
    if hasattr(trainer_class, "takes_substitutes"):
        return False
    modules = [sys.modules[base.__module__] for base in trainer_class.__mro__ if base.__module__.startswith("trl.")]
    return any(hasattr(module, name) for module in modules for name in ("gather", "gather_object"))


Loss = Callable[[Any, nn.Module, Any], Any]  # TRL's own, of a trainer, a model and a batch


class TrlHooks:
    """Turns private methods that several of TRL's trainers have into calls of public ones, which a subclass defines."""

    def run_loss(self, loss: Loss, model: nn.Module, inputs: Any) -> Any:
        raise NotImplementedError

    def arguments_for_dataset(self, args: Any) -> Any:
        raise NotImplementedError

    def _compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def loss(trainer: Any, model: nn.Module, inputs: Any) -> Any:
            stock: Any = super(TrlHooks, trainer)  # noqa: UP008  (it may be a copy of `self`)
            return stock._compute_loss(model, inputs, *args, **kwargs)

        return self.run_loss(loss, model, inputs)

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, *others: Any, **kwargs: Any) -> Any:
        stock: Any = super()
        return stock._prepare_dataset(dataset, processing_class, self.arguments_for_dataset(args), *others, **kwargs)

    def _send_telemetry(self) -> None:
        """TRL would describe the run to the Hub, which nobody has asked for."""


def scratch_copy(trainer: Any) -> Any:
    """A trainer on which a loss can run without counting in this one's metrics, tokens or entropy coefficient."""
    scratch = copy.copy(trainer)
    scratch._metrics = {mode: defaultdict(list) for mode in trainer._metrics}
    return scratch


def has_trls_loss(trainer_class: type) -> bool:
    """Whether no class but TRL's and oslo's has a part in the trainer's loss."""
    authors = [cls for cls in trainer_class.__mro__ if {"compute_loss", "_compute_loss"} & vars(cls).keys()]
    return all(cls.__module__.partition(".")[0] in ("oslo", "trl", "transformers") for cls in authors)


class PrecomputeHooks:
    """For the trainers that have `precompute_ref_log_probs`."""

    accelerator: Any

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's first rank writes a file that all the ranks read. For a dataset in memory, each has its own path."""
        accelerator = self.accelerator
        if not (getattr(dataset, "cache_files", None) and datasets.is_caching_enabled()):
            accelerator = copy.copy(accelerator)
            accelerator.__class__ = type("EveryRankWrites", (type(accelerator),), {"is_main_process": True})
        with overriding(self, accelerator=accelerator):
            stock: Any = super()
            return stock._precompute_ref_logps(dataset, *args, **kwargs)


# The entries of a batch of distillation's, besides the tokens, that both models are given.
DISTILLED_MEDIA = (
    *("pixel_values", "image_grid_thw", "pixel_attention_mask", "spatial_shapes", "image_sizes"),
    *("token_type_ids", "mm_token_type_ids", "image_position_ids"),
)


class DivergenceLoss(NamedTuple):
    """What TRL's `compute_loss` takes from distillation's `_compute_loss`."""

    loss: Tensor
    entropy_sum: Tensor
    token_count: Tensor
    by_teacher: Tensor  # (2, teachers): the sum of the divergences, and the tokens


class DistillationHooks(with_substitutes(trl.DistillationTrainer)):  # type: ignore[misc]
    """TRL calls the models' decoders and reads their heads' weights, which passes by stages and slices."""

    @property
    def _forward_redirection(self) -> Callable[..., Any]:
        """TRL's runs the loss inside the wrapper's `forward`, and hands it the bare model."""
        if not self.uses_own_heads:
            return self._stock_redirection
        return lambda wrapper, _, loss, __, *others: loss(wrapper, *others)

    @_forward_redirection.setter
    def _forward_redirection(self, redirection: Callable[..., Any]) -> None:
        self._stock_redirection = redirection

    @property
    def uses_own_heads(self) -> bool:
        return "add_fused_lm_head" in self.substitutes

    def divergence_loss(self, model: nn.Module, inputs: dict[str, Any], count: Tensor | None) -> DivergenceLoss:
        """`count` divides the sum over this process's tokens. Without one, the loss is their mean."""
        raise NotImplementedError

    def _compute_loss(self, model: nn.Module, inputs: Any, num_items_in_batch: Any) -> Any:
        loss = self.divergence_loss if self.uses_own_heads else super()._compute_loss
        return loss(model, inputs, num_items_in_batch)


class OnlineHooks:
    """For the trainers that generate: GRPO, RLOO and distillation. It must precede every subclass of `Trainer`."""

    accelerator: Any
    args: Any
    model_wrapped: Any
    _metrics: dict[str, dict[str, list[float]]]

    def next_rollouts(self, take: Callable[[], Any]) -> Any:
        """`take` returns the inputs of the next loss. If no rollouts are left, it collects and divides new ones."""
        return take()

    def collect_rollouts(self, collect: Callable[[], Any]) -> Any:
        """`collect` generates and rewards a batch of completions. TRL then shuffles it with torch's CPU generator."""
        return collect()

    def run_episodes(self, prompts: list[Any], run: Callable[[], Any]) -> Any:
        """`run` completes the prompts, which have their environments' observations, in as many turns as tools need."""
        return run()

    def call_tools(self, loop: Callable[[Callable[..., Any]], Any], turn: Callable[..., Any]) -> Any:
        """`loop` runs the turns after the first, and generates with the function that it is given."""
        return loop(turn)

    def sample_completions(self, sample: Callable[[], Any]) -> Any:
        """`sample` generates one turn for this process's prompts."""
        return sample()

    @property
    def training_metrics(self) -> dict[str, list[float]]:
        """The values of each since the last log, which reports their mean."""
        return self._metrics["train"]

    def replace_environments(self, factory: Callable[[], object]) -> None:
        """TRL keeps the tools' descriptions, which it has read from one instance of each."""
        self._environment_pool: dict[str | None, list[object]] = {name: [] for name in self._environment_pool}
        self.environment_factories = dict.fromkeys(self._environment_pool, factory)

    def generate_as_trl(self, **inputs: Any) -> Tensor:
        """The model's own `generate`, with its activation checkpointing off."""
        checkpointing = self.args.gradient_checkpointing_kwargs
        with unwrap_model_for_generation(
            self.model_wrapped, self.accelerator, gradient_checkpointing_kwargs=checkpointing
        ) as model:
            return model.generate(**inputs)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        stock: Any = super()
        return self.next_rollouts(functools.partial(stock._prepare_inputs, generation_batch))

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        stock: Any = super()
        return self.collect_rollouts(functools.partial(stock._generate_and_score_completions, inputs))

    def _generate(self, prompts: list[Any]) -> Any:
        stock: Any = super()
        return self.run_episodes(prompts, functools.partial(stock._generate, prompts))

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        stock: Any = super()
        return self.sample_completions(functools.partial(stock._generate_single_turn, *args, **kwargs))

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        def loop(turn: Callable[..., Any]) -> Any:
            trainer = copy.copy(self)
            vars(trainer)["_generate_single_turn"] = turn
            stock: Any = super(OnlineHooks, trainer)
            return stock._tool_call_loop(*args, **kwargs)

        return self.call_tools(loop, self._generate_single_turn)


class GroupHooks:
    """For the trainers that have reward functions: GRPO and RLOO."""

    def score_completions(self, score: Callable[[], Any]) -> Any:
        """`score` calls the policy or the reference model for the completions' log-probabilities."""
        return score()

    def reward_completions(self, reward: Callable[[], Tensor]) -> Tensor:
        """`reward` calls the reward functions, and gathers their results."""
        return reward()

    @property
    def buffered_rollouts(self) -> tuple[list[dict[str, Any]], int]:
        """The batches of the last generation, and how many batches the run has taken."""
        return self._buffered_inputs, self._step

    @buffered_rollouts.setter
    def buffered_rollouts(self, buffered: tuple[list[dict[str, Any]], int]) -> None:
        self._buffered_inputs, self._step = buffered

    @property
    def logged_by_rewards(self) -> tuple[Any, Any]:
        """What the reward functions have given to `log_extra` and `log_metric`."""
        return self._pending_extra_logs, self._pending_metrics

    @logged_by_rewards.setter
    def logged_by_rewards(self, logged: tuple[Any, Any]) -> None:
        self._pending_extra_logs, self._pending_metrics = logged

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        stock: Any = super()
        return self.score_completions(functools.partial(stock._get_per_token_logps_and_entropies, *args, **kwargs))

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        stock: Any = super()
        return self.reward_completions(functools.partial(stock._calculate_rewards, *args, **kwargs))
