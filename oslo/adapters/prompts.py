"""Virtual tokens on a parallel model. The first stage holds their encoder, whole on each of its tensor ranks."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from peft import PeftModel, PeftType, PromptLearningConfig
from torch import Tensor, nn

from oslo import call_context
from oslo.distributed.random import seeded
from oslo.runtime.batch import by_name
from oslo.runtime.losses.tasks import IGNORED
from oslo.runtime.state import ParallelModel


class _Lookup(nn.Module):
    """The whole embedding as peft's initialisers expect it, on a rank that holds a slice."""

    def __init__(self, model: ParallelModel) -> None:
        super().__init__()
        self.table = model.get_input_embeddings()
        self.num_embeddings = model._placed().vocab_size
        vars(self)["weight"] = self.table.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.table(ids)


class Prompted(nn.Module):
    """Mixin for peft's model."""

    base_model: ParallelModel
    active_peft_config: PromptLearningConfig

    def word_embeddings(self, ids: Tensor) -> Tensor:
        placement = self.base_model._placed()  # peft calls this before the base model has moved the inputs
        vectors = self.base_model.get_input_embeddings()(ids.to(placement.mesh.device))
        stage = placement.stage
        return vectors if stage is None else vectors.to(stage.dtype)

    def get_prompt(self, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self.base_model, "prompt_encoder"):
            return super().get_prompt(batch_size, *args, **kwargs)  # type: ignore[misc]
        config = self.active_peft_config
        return torch.zeros(batch_size, config.num_virtual_tokens, config.token_dim, device=self.base_model.device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.base_model._placed().stage is None:
            return super().forward(*args, **kwargs)
        # Each micro-batch needs a graph of its own back to the encoder. Until then, zeros keep the tokens' places.
        batch = {key: value for key, value in by_name(type(self).forward, args, kwargs).items() if value is not None}
        if "input_ids" not in batch or {"position_ids", "token_type_ids", "shift_labels"} & batch.keys():
            raise ValueError("With virtual tokens over stages, pass input_ids, attention_mask and labels alone.")
        count = self.active_peft_config.num_virtual_tokens
        for key, filler in (("input_ids", 0), ("attention_mask", 1), ("labels", IGNORED)):
            if key in batch:
                batch[key] = F.pad(batch[key], (count, 0), value=filler)

        def embed(ids: Tensor) -> Tensor:
            words = self.word_embeddings(ids[:, count:])
            return torch.cat([self.get_prompt(len(ids)).to(words.dtype), words], dim=1)

        with call_context.using(embed=embed):
            return self.base_model(**batch)


def place_encoder(adapted: PeftModel, name: str, seed: int) -> None:
    """Moves it into the base model, whose parameters are the ones that clipping, schedules and engines go by."""
    model = cast(ParallelModel, adapted.base_model)
    config = adapted.peft_config[name]
    encoders = adapted.prompt_encoder
    placement = model._placed()
    del adapted.prompt_encoder, adapted.word_embeddings
    if placement.stage is not None and not placement.stage.is_first:
        return
    if config.peft_type in (PeftType.P_TUNING, PeftType.PROMPT_TUNING):
        lookup = [_Lookup(model)] if config.peft_type == PeftType.PROMPT_TUNING else []
        with seeded(seed, placement.mesh.device):
            encoders[name] = type(encoders[name])(config, *lookup).requires_grad_(not config.inference_mode)
    model.prompt_encoder = encoders.to(placement.mesh.device)
