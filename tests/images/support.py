"""Tiny vision-language models, and batches whose rows have no image, one or several."""

import torch
import transformers

from oslo.families import tiny
from tests.support import models

IMAGE, START, END = 98, 97, 96  # tokens: one of an image's, and those around them
IMAGES_IN_ROW = (1, 0, 3, 0, 0, 2, 1)
_GRIDS = ((1, 2, 4), (1, 4, 4), (1, 6, 2), (1, 2, 2))
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}


def tiny_config(model_type, **token_ids):
    config = transformers.AutoConfig.for_model(model_type)
    cls = transformers.AutoModelForImageTextToText._model_mapping[type(config)]
    fields = tiny.tiny_config(cls, config).to_dict()
    text, vision = fields["text_config"], fields["vision_config"]
    text |= {"vocab_size": token_ids.get("vocab_size", models.VOCABULARY), "pad_token_id": 0}
    vision |= _TOWER
    image, start, end = (token_ids.get(*item) for item in {"image": IMAGE, "start": START, "end": END}.items())
    if model_type.startswith("qwen"):
        vision |= {"depth": 3, "num_heads": 2, "out_hidden_size": text["hidden_size"]}
        fields |= {"image_token_id": image, "video_token_id": 95, "vision_start_token_id": start}
        fields["vision_end_token_id"] = end
    else:
        vision |= {"num_hidden_layers": 3, "image_size": 8}
        fields |= {"image_token_index": image}
    if model_type == "gemma3":
        fields |= {"mm_tokens_per_image": 4, "boi_token_index": start, "eoi_token_index": end}
    if model_type == "qwen2_5_vl":
        text["rope_parameters"]["mrope_section"] = [2, 3, 3]
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
    if "deepstack_visual_indexes" in vision:
        vision["deepstack_visual_indexes"] = [0, 1, 2]
    if "num_position_embeddings" in vision:
        vision["num_position_embeddings"] = 16
    return cls, type(config).from_dict(fields)


def write_checkpoint(model_type, folder, **token_ids):
    tiny.random_model(*tiny_config(model_type, **token_ids)).save_pretrained(folder)
    return folder


def batch(model_type, images_in_row=IMAGES_IN_ROW, side="right", seed=0):
    """As the family's processor would make it."""
    generator = torch.Generator().manual_seed(seed)
    is_qwen = model_type.startswith("qwen")
    rows, grids = [], []
    for count in images_in_row:
        row = torch.randint(3, 90, (2,), generator=generator).tolist()
        for _ in range(count):
            grids.append(_GRIDS[len(grids) % len(_GRIDS)])
            row += [START, *[IMAGE] * (grids[-1][1] * grids[-1][2] // 4 if is_qwen else 4), END]
        rows.append(torch.tensor(row + torch.randint(3, 90, (3,), generator=generator).tolist()))
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    if model_type != "llava":
        inputs["mm_token_type_ids" if is_qwen else "token_type_ids"] = (ids == IMAGE).long()
    if grids and is_qwen:
        inputs["image_grid_thw"] = torch.tensor(grids)
        patches = int(inputs["image_grid_thw"].prod(-1).sum())
        inputs["pixel_values"] = torch.randn(patches, 3 * 2 * 4 * 4, generator=generator)
    elif grids:
        inputs["pixel_values"] = torch.randn(len(grids), 3, 8, 8, generator=generator)
    return inputs


def labelled(inputs):
    ids = inputs["input_ids"]
    return {**inputs, "labels": ids.masked_fill((ids == 0) | (ids == IMAGE), -100)}
