"""Batches with images for a tiny model of any type, made without a processor.

The model must be whole, and have its weights, since it is run to see which pixels it takes, and how many tokens they
become. The batches are the same on every call.
"""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel

from oslo.compat.mixins import original_classes
from oslo.families import tiny
from oslo.families.answer import in_one_line
from oslo.families.config_fields import TOKEN_ID
from oslo.families.pixel_forms import PictureRows, PixelForm, Shape, forms_for

_VARIED: PictureRows = [[(1, 2)], [], [(2, 2), (2, 1)]]
_ONE_EACH: PictureRows = [[(1, 2)], [(2, 2)], [(2, 1)]]
_IMAGE_TOKEN = ("image_token_id", "image_token_index", "image_patch_id")
_START = ("vision_start_token_id", "image_start_token_id", "boi_token_id", "boi_token_index", "im_start_id")
_END = ("vision_end_token_id", "image_end_token_id", "eoi_token_id", "eoi_token_index", "im_end_id")
_MARK_IMAGES = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids", "image_embeds_position_mask")
_ATTEND_TO_IMAGES = ("cross_attention_mask", "image_attention_mask")


def has_tower(model: PreTrainedModel) -> bool:
    """Whether the model takes images beside text. It may be sharded, or have no weights."""
    arguments = _arguments(model)
    is_left_out = getattr(model.config, "vision_config", True) is None
    return "input_ids" in arguments and bool({"pixel_values", "flattened_patches"} & arguments) and not is_left_out


def labelled_batch(model: PreTrainedModel) -> dict[str, Tensor]:
    """Right-padded rows with one image, none and two, or with one each if the model needs that."""
    return batch_and_prompts(model)[0]


def prompts(model: PreTrainedModel) -> dict[str, Tensor]:
    """Those rows padded on the left, and without labels."""
    return batch_and_prompts(model)[1]


def batch_and_prompts(model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Both of the above. Raises ValueError, with the likeliest form's error, if the model takes none of the forms."""
    errors = []
    was_training = model.training
    try:
        for maker in _makers(model.eval()):
            try:
                with torch.no_grad():
                    batch = maker.labelled()
                    model(**{name: value.to(model.device) for name, value in batch.items()})
                    return batch, maker.unlabelled("left")
            except Exception as error:
                errors.append(error)
    finally:
        model.train(was_training)
    raise ValueError(f"it takes none of the forms of images that oslo can make ({in_one_line(errors[0])})") from errors[
        0
    ]


def _arguments(model: PreTrainedModel) -> set[str]:
    return set(inspect.signature(original_classes(type(model))[0].forward).parameters)


def _makers(model: PreTrainedModel) -> Iterator["_Maker"]:
    arguments = _arguments(model)
    pairs_by_position = "image_embeds_position_mask" in arguments
    may_vary = pairs_by_position or _first_id(model.config, _IMAGE_TOKEN) or arguments & set(_ATTEND_TO_IMAGES)
    for rows in (_VARIED, _ONE_EACH) if may_vary else (_ONE_EACH,):
        for form in forms_for(model.config, arguments):
            yield _Maker(model, form, rows)


def _first_id(config: PreTrainedConfig, names: tuple[str, ...]) -> list[int]:
    """A list of that one token, which is empty if the config has none."""
    ids = (getattr(config, name, None) for name in names)
    return [token for token in ids if token is not None][:1]


@dataclass(frozen=True)
class _Maker:
    """Makes the inputs for so many pictures in each row, in one form."""

    model: PreTrainedModel
    form: PixelForm
    rows: PictureRows

    def labelled(self) -> dict[str, Tensor]:
        batch = self.unlabelled("right")
        ids = batch["input_ids"]
        return batch | {"labels": ids.masked_fill((batch["attention_mask"] == 0) | self._is_image(ids), -100)}

    def unlabelled(self, side: Literal["left", "right"]) -> dict[str, Tensor]:
        words = self._words()
        rows = []
        for number, shapes in enumerate(self.rows):
            row = [next(words) for _ in range(2)]
            for shape in shapes:
                row += [*self._tokens_of(shape), next(words)]
            rows.append(torch.tensor(row + [next(words) for _ in range(4 - number)]))
        ids = pad_sequence(rows, batch_first=True, padding_side=side)
        inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()} | self.form(self.rows)

        arguments = _arguments(self.model)
        inputs |= {name: self._is_image(ids).long() for name in _MARK_IMAGES if name in arguments}
        for name in arguments.intersection(_ATTEND_TO_IMAGES):  # (rows, length, pictures), and then by tile
            is_there = inputs["pixel_values"].flatten(2).any(2)
            mask = inputs["attention_mask"][..., None] * is_there[:, None]
            inputs[name] = (
                mask[..., None] * inputs["aspect_ratio_mask"][:, None] if "aspect_ratio_mask" in inputs else mask
            )
        if "qformer_input_ids" in arguments:
            inputs["qformer_input_ids"] = torch.tensor([[next(words) for _ in range(3)] for _ in rows])
        return inputs

    def _words(self) -> Iterator[int]:
        """Tokens that mean nothing special to the model."""
        fields = self.model.config.to_dict()
        special = {token for name, token in fields.items() if re.fullmatch(TOKEN_ID, name) and type(token) is int}
        tokens = tiny.padded_tokens(self.model, "right")["input_ids"]
        plain = [token for token in tokens[tokens > 0].tolist() if token not in special]
        while True:
            yield from plain

    def _image_token(self) -> list[int]:
        has_own_mask = "image_embeds_position_mask" in _arguments(self.model)  # and then any token will do
        return _first_id(self.model.config, _IMAGE_TOKEN) or ([2] if has_own_mask else [])

    def _is_image(self, ids: Tensor) -> Tensor:
        return torch.isin(ids, torch.tensor(self._image_token(), dtype=torch.long))

    def _tokens_of(self, shape: Shape) -> list[int]:
        """The tokens that stand for one picture in its row."""
        config = self.model.config
        token = self._image_token()
        if not token or _arguments(self.model).intersection(_ATTEND_TO_IMAGES):
            return token
        return _first_id(config, _START) + token * self._features(shape) + _first_id(config, _END)

    def _features(self, shape: Shape) -> int:
        """How many vectors the tower makes of the picture."""
        model = self.model
        holder: Any = next(one for one in (model.base_model, model) if hasattr(one, "get_image_features"))
        inputs = {name: value.to(model.device) for name, value in self.form([[shape]]).items()}
        if "qformer_input_ids" in _arguments(model):
            inputs["qformer_input_ids"] = torch.tensor([[3]], device=model.device)
        for name, parameter in inspect.signature(holder.get_image_features).parameters.items():
            if name.startswith("vision_feature") and parameter.default is parameter.empty:
                inputs[name] = getattr(model.config, name)
        output = holder.get_image_features(**inputs)
        features = output.last_hidden_state if output.get("pooler_output") is None else output.pooler_output
        embedding: nn.Module = model.get_input_embeddings()
        return sum(one.numel() for one in features) // embedding.get_parameter("weight").shape[1]
