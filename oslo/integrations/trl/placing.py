"""`layout` in TRL's trainers: the policy, and the reference, reward and teacher models that follow it."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import trl
from accelerate.utils import set_seed
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel, TrainingArguments

from oslo.checkpoint.origin import origin_of
from oslo.compat import trl_private
from oslo.distributed.once import warn_once_for_job
from oslo.integrations.new_weights import draw_as_peft, draw_as_transformers
from oslo.integrations.placing import LayoutArguments, Placer

_CREATE = "create_model_from_path"
_SCORER: dict[str, Any] = {"architecture": AutoModelForSequenceClassification, "num_labels": 1}


class PlacedModels:
    """Makes the models among a trainer's arguments parallel, if it has a layout. Make it on every rank."""

    def __init__(
        self,
        trainer: object,
        arguments: dict[str, Any],
        layout: LayoutArguments | None,
        teacher_layout: LayoutArguments | None,
    ) -> None:
        """Changes `arguments`, which are those of TRL's `__init__` by name. Its model is then no name."""
        self._args = arguments.get("args")
        self._has_teachers = any("teacher_model" in inspect.signature(cls).parameters for cls in _trl_bases(trainer))
        if teacher_layout is not None and not self._has_teachers:
            raise TypeError(f"{type(trainer).__name__} has no teacher_model, and so takes no teacher_layout.")
        self._teacher_placer = None if teacher_layout is None else Placer.of(teacher_layout)
        self._adds_adapter = arguments.get("peft_config") is not None
        self._placer = Placer.for_trainer(layout, self._args)
        self._loaded: tuple[str, nn.Module, Tensor] | None = None  # a name, its model, and the generator after it

        if self._placer is not None:
            self._place_policy(self._placer, trainer, arguments)
            if _is_plain(arguments.get("ref_model")):
                self._placer.for_frozen().place(arguments["ref_model"])
            if (rewards := arguments.get("reward_funcs")) is not None:
                arguments["reward_funcs"] = list(map(self._reward, rewards if isinstance(rewards, list) else [rewards]))
        elif getattr(arguments["model"], "mpu", None) is not None:
            warn_once_for_job()  # before TRL's own
        teachers: Any = arguments.get("teacher_model")
        for teacher in filter(_is_plain, teachers.values() if isinstance(teachers, Mapping) else [teachers]):
            if self._teacher_placer is None:
                self._follow(teacher)
            else:
                self._teacher_placer.place(teacher)

    def hand_over(self, arguments: dict[str, Any], substitutes: dict[str, Callable[..., Any]]) -> None:
        """Has TRL's `__init__` ask for the models that were named, so that it treats them as its own."""
        if self._placer is None and self._teacher_placer is None:
            return
        if self._placer is not None and self._adds_adapter:
            substitutes["get_peft_model"] = partial(_with_stock_start, substitutes["get_peft_model"])
        waiting: list[Callable[..., nn.Module]] = []
        if self._loaded is not None:
            arguments["model"], policy, generator_state = self._loaded
            waiting.append(partial(_as_if_loaded_now, policy, generator_state))
        elif isinstance(arguments["model"], str):
            waiting.append(trl_private.create_model_from_path)
        create_other = self._load_teacher if self._has_teachers else substitutes[_CREATE]
        substitutes[_CREATE] = lambda *args, **kwargs: (waiting.pop() if waiting else create_other)(*args, **kwargs)

    def _init_options(self) -> dict[str, Any]:
        return dict(getattr(self._args, "model_init_kwargs", None) or {})

    def _place_policy(self, placer: Placer, trainer: object, arguments: dict[str, Any]) -> None:
        name = arguments["model"]
        if not isinstance(name, str):
            placer.place(name, arguments.get("optimizers", (None,))[0])
            return
        options = self._init_options()
        if arguments.get("quantization_config") is not None:  # TRL refuses one in both places
            options["quantization_config"] = arguments["quantization_config"]
        if isinstance(trainer, trl.RewardTrainer):
            options |= _SCORER
        set_seed(getattr(self._args, "seed", TrainingArguments.seed))  # as TRL does, for a new head
        generator_state = torch.get_rng_state()
        policy = arguments["model"] = placer.load(name, **options)
        if self._adds_adapter and not isinstance(policy, PeftModel) and not origin_of(policy).new_weights:
            draw_as_transformers(policy, generator_state)  # which moves the generator even so, for some models
        if hasattr(trainer, "takes_substitutes") and not isinstance(
            policy, PeftModel
        ):  # any other may load it in another way
            self._loaded = name, policy, torch.get_rng_state()

    def _load_teacher(self, name: str, **options: Any) -> nn.Module:
        if self._teacher_placer is not None:
            return self._teacher_placer.load(name, **options)
        return self._follow(name, **options) or trl_private.create_model_from_path(name, **options)

    def _reward(self, reward: Any) -> Any:
        """TRL loads a name with the policy's options but for its revision, and in the checkpoint's dtype."""
        if not isinstance(reward, str) and not _is_plain(reward):
            return reward
        options = {"dtype": "auto", **self._init_options(), **_SCORER}
        options.pop("revision", None)
        return self._follow(reward, "resize_token_embeddings", **options) or reward

    def _follow(self, model: str | nn.Module, *left_out: str, **options: Any) -> nn.Module | None:
        """Gives another model the policy's ranks. Returns None if it cannot have them, as with too few heads."""
        if self._placer is None:
            return None
        without = partial(self._placer.for_frozen, "pipeline_split", *left_out)
        placers = [without()]
        if "expert_parallel_size" in self._placer.arguments:
            placers.append(without("expert_parallel_size"))  # for a dense model
        for placer in placers:
            try:
                if isinstance(model, str):
                    return placer.load(model, **options)
                placer.place(model)
                return model
            except ValueError as error:
                if isinstance(model, PeftModel):  # whose adapter is off by now
                    raise
                reason = error
        name = model if isinstance(model, str) else type(model).__name__
        warnings.warn(f"Every rank holds all of {name}, which cannot take the policy's layout. {reason}", stacklevel=1)
        return None


def _as_if_loaded_now(policy: nn.Module, generator_state: Tensor, *_: object, **__: object) -> nn.Module:
    torch.set_rng_state(generator_state)  # TRL has seeded it again
    return policy


def _with_stock_start(add_adapter: Callable[..., nn.Module], model: nn.Module, config: PeftConfig) -> nn.Module:
    generator_state, as_given = torch.get_rng_state(), copy.deepcopy(config)
    adapted = add_adapter(model, config)
    draw_as_peft(adapted, as_given, generator_state)
    return adapted


def _trl_bases(trainer: object) -> list[type]:
    return [cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]


def _is_plain(model: object) -> bool:
    return isinstance(model, PreTrainedModel | PeftModel) and getattr(model, "mpu", None) is None
