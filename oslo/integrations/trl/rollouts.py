"""Answers TRL's call of `generate` with oslo's engine, on the weights that train."""

import copy
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig

from oslo.decoding.install import weights_of
from oslo.distributed.collectives import all_gather_objects
from oslo.inference import generation_settings, local
from oslo.modeling.mixin import GeneratingMixin

SOURCE_VARIABLE = "OSLO_ROLLOUTS"
_ASKED = f"{SOURCE_VARIABLE}=generate asks for it"
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # a processor gives zeros for text


def say_why_not(reason: str) -> None:
    """Python shows each reason once."""
    warnings.warn(f"Rollouts do not run on oslo's engine, since {reason}.", stacklevel=1)


class Rollouts:
    """TRL is given it in place of the model that it unwraps for generation.

    Args:
        stock: the model's own `generate`, as TRL would have called it.
        next_seed: gives that of each call.
        autocast: the trainer's mixed precision.

    Attributes:
        logprobs: of the last call's tokens, under the distribution from which they were drawn. None unless the sampler
            has another precision than the trainer.
    """

    def __init__(
        self,
        model: GeneratingMixin,
        stock: Callable[..., Tensor],
        next_seed: Callable[[], int],
        autocast: Callable[[], AbstractContextManager[None]],
    ) -> None:
        source = os.environ.get(SOURCE_VARIABLE) or "engine"
        if source not in ("engine", "generate"):
            raise ValueError(f'{SOURCE_VARIABLE} must be "engine" or "generate", not {source!r}.')
        self._model = model
        self._stock = stock
        self._next_seed = next_seed
        self._autocast = autocast
        self._uses_engine = source == "engine"
        self.logprobs: list[list[float]] | None = None

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor, generation_config: GenerationConfig, **others: Tensor
    ) -> Tensor:
        """Takes prompts that are padded on the left, and returns them with their answers, padded on the right."""
        self.logprobs = None
        config = self._settings(generation_config)
        prompts = [ids[mask].tolist() for ids, mask in zip(input_ids.cpu(), attention_mask.cpu() != 0, strict=True)]
        if obstacle := self._agreed(self._obstacle(prompts, config, others)):
            if obstacle != _ASKED:
                say_why_not(obstacle)
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **others}
            return self._stock(**inputs, generation_config=generation_config)

        answers = self._answers(prompts, config)
        longest = max(map(len, answers))
        padded = [answer + [config.pad_token_id] * (longest - len(answer)) for answer in answers]
        return torch.cat([input_ids, input_ids.new_tensor(padded)], dim=1)

    def wait_for_other_replicas(self, generation_config: GenerationConfig) -> None:
        """Lends this replica's weights or experts to the others, for as long as their tools ask for more turns."""
        while (obstacle := self._agreed(None)) is not None:
            if obstacle:
                token = torch.full((1, 1), generation_config.pad_token_id)
                self._stock(input_ids=token, attention_mask=torch.ones_like(token), generation_config=generation_config)
            else:
                self._answers([], self._settings(generation_config))

    def _answers(self, prompts: list[list[int]], config: GenerationConfig) -> list[list[int]]:
        has_own_precision = weights_of(self._model) is not None
        batching = ContinuousBatchingConfig(
            seed=self._next_seed(), return_logprobs=has_own_precision, disable_nccl_graph_mixing=False
        )
        with self._autocast():
            results = self._model.generate_batch(prompts, config, batching).values()
        if error := next((result.error for result in results if result.error), None):
            raise RuntimeError(f"A rollout has failed. {error}")
        if has_own_precision:
            self.logprobs = [result.logprobs for result in results]
        return [result.generated_tokens for result in results]

    def _settings(self, given: GenerationConfig) -> GenerationConfig:
        """As in `generate`, what TRL leaves unset is the model's, or else transformers' default."""
        config = copy.deepcopy(given)
        config.update(**self._model.generation_config.to_dict(), defaults_only=True)
        config.update(top_k=generation_settings.DEFAULT_TOP_K, defaults_only=True)
        return config

    def _obstacle(self, prompts: list[list[int]], config: GenerationConfig, others: dict[str, Tensor]) -> str:
        """Why the engine cannot give this replica's answers. It is empty if it can."""
        if not self._uses_engine:
            return _ASKED
        if self._obstacle_in_model:
            return self._obstacle_in_model
        if any(name not in _TOKEN_TYPES or value.any() for name, value in others.items()):
            return "the prompts have images"
        if config.stop_strings or config.max_new_tokens is None:
            return "it needs a max_completion_length, and takes no stop_strings"
        try:
            generation_settings.check(config, self._model.config.get_text_config().vocab_size, is_served=False)
        except ValueError as error:
            return str(error).removesuffix(" Use generate.").rstrip(".").replace("The", "the", 1)
        return local.length_obstacle(self._model, max(map(len, prompts)) + config.max_new_tokens) or ""

    @cached_property
    def _obstacle_in_model(self) -> str | None:
        """Every rank finds it in the first call, which they all make."""
        with self._autocast():
            return local.why_not_batched(self._model)

    def _agreed(self, obstacle: str | None) -> str | None:
        """Replicas that share weights or experts take one way. None says that one, or every one, has no turn."""
        mesh = self._model.mpu
        if mesh is None or not local.shares_with_other_replicas(self._model):
            return obstacle
        return max((one for one in all_gather_objects(obstacle, mesh.data) if one is not None), default=None)
