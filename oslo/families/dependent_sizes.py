"""The sizes that a config ties to others, which a tiny form must work out again.

Each rule takes the fields of a config or of a sub-config before and after shrinking, and returns new values for some.
"""

import math
import re
from typing import Any

from oslo.families.config_fields import HEADS, IMAGE_SIZE, KV_HEADS, LENGTH, ConfigDict, largest


def dependent_sizes(fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    """`small`, with every rule applied."""
    for rule in (_widths, _narrow, _heads, _depths, _positions, _tower, _joint, _norms):
        small = small | rule(fields, small)
    return small


def _widths(fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    sizes: ConfigDict = {}
    if fields.get("attention_hidden_size") and fields.get("hidden_size"):
        sizes["attention_hidden_size"] = small["hidden_size"] * fields["attention_hidden_size"] // fields["hidden_size"]
    if fields.get("qk_dim_factor"):  # the config rounds the width of its queries up, and the model does not
        widened = min(fields["hidden_size"], round(small["hidden_size"] / fields["qk_dim_factor"]))
        sizes["hidden_size"] = sizes["embedding_dim"] = widened
    return sizes


def _narrow(fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    """A model that keeps its width also keeps its heads, if fewer would not be of an even size, as RoPE needs."""
    width, old_width = (largest(one, "hidden_size|d_model|n_embd") for one in (small, fields))
    heads = largest(small, HEADS)
    if not heads or width != old_width or width % (2 * heads) == 0:
        return {}
    return {name: value for name, value in fields.items() if re.fullmatch(f"{HEADS}|{KV_HEADS}", str(name))}


def _heads(fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    sizes: ConfigDict = {}
    if fields.get("qk_rope_head_dim") and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        sizes["head_dim"] = small["qk_rope_head_dim"]
    if "expand" in fields and "num_heads" in fields:
        sizes["num_heads"] = small["expand"] * small["hidden_size"] // small["head_dim"]
    if "linear_num_key_heads" in fields and fields.get("linear_num_value_heads"):  # a delta net's heads stay grouped
        heads = small["linear_num_value_heads"]
        is_grouped = fields["linear_num_key_heads"] < fields["linear_num_value_heads"]
        sizes["linear_num_key_heads"] = math.gcd(heads, heads // 2) if is_grouped else heads
    return sizes


def _norms(fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    """With random weights, a recurrence leaves some heads near zero at first, and their norm would magnify rounding."""
    if "linear_num_key_heads" in fields and "rms_norm_eps" in fields:
        return {"rms_norm_eps": max(fields["rms_norm_eps"], 1e-4)}
    return {"norm_eps": 0.1} if fields.get("qk_dim_factor") else {}


def _depths(fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    sizes: ConfigDict = {}
    if "attention_types" in fields:  # GPT-Neo's run-length form of its `attention_layers`
        sizes["attention_types"] = [[small["attention_layers"], 1]]
    if fields.get("num_layers_per_stack"):  # `num_hidden_layers` counts every pass through the stacks
        passes = fields["num_hidden_layers"] // fields["num_layers_per_stack"]
        sizes["num_layers_per_stack"] = 2
        sizes["num_hidden_layers"] = 2 * passes
    if fields.get("n_recurrent_layers"):
        ends = {name: min(1, fields[name]) for name in ("n_input_layers", "n_output_layers")}
        sizes |= ends | {"n_recurrent_layers": small["num_hidden_layers"] - sum(ends.values())}
    if fields.get("loop_layer_index_end"):  # the blocks between the first and the last run several times
        sizes |= {"loop_layer_index_start": 1, "loop_layer_index_end": small["num_hidden_layers"] - 1}
        sizes["n_layers_per_attn_res_block"] = 1  # of which both must be multiples
    if fields.get("insert_layer_id"):
        sizes["insert_layer_id"] = 1
    return sizes


def _positions(fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    sizes: ConfigDict = {}
    if small.get("rope_parameters"):
        sizes["rope_parameters"] = _shrunk_rope(small["rope_parameters"], fields, small)
    if fields.get("compress_rates"):  # its indexer counts groups of keys
        sizes["index_topk"] = min(2, fields["index_topk"])
    if fields.get("axial_pos_embds"):  # in training, a row must fill the grid of positions
        side = math.isqrt(LENGTH)
        quarter = small["hidden_size"] // 4
        sizes["axial_pos_shape"] = [side, side]
        sizes["axial_pos_embds_dim"] = [quarter, small["hidden_size"] - quarter]
        sizes["max_position_embeddings"] = LENGTH
    return sizes


def _shrunk_rope(rope: ConfigDict, fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    """The parameters of RoPE, or of one for each kind of block, with the lists that go by frequency."""
    rope = {name: _shrunk_rope(one, fields, small) if isinstance(one, dict) else one for name, one in rope.items()}
    if "long_factor" in rope:  # LongRoPE has a factor for each frequency
        frequencies = len(rope["long_factor"]) * _rope_head_dim(small) // _rope_head_dim(fields)
        rope |= {name: rope[name][-frequencies:] for name in ("long_factor", "short_factor")}
    if sections := rope.get("mrope_section"):  # how many frequencies go to time, height and width
        frequencies = sum(sections) * _rope_head_dim(small) // _rope_head_dim(fields)
        scaled = [max(1, section * frequencies // sum(sections)) for section in sections]
        odd_one = min(range(len(sections)), key=lambda axis: sections.count(sections[axis]))
        scaled[odd_one] += max(0, frequencies - sum(scaled))
        rope["mrope_section"] = scaled
    return rope


def _rope_head_dim(fields: ConfigDict) -> int:
    """The head_dim that the number of RoPE frequencies is in proportion to."""
    return fields.get("qk_rope_head_dim") or fields.get("head_dim") or fields["hidden_size"] // largest(fields, HEADS)


def _tower(fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    sizes: ConfigDict = {}
    if fields.get("window_size") and fields.get("spatial_merge_size"):  # in pixels: two merged patches a side
        sizes["window_size"] = min(fields["window_size"], 2 * small["patch_size"] * small["spatial_merge_size"])
    if fields.get("model_patch_size"):
        sizes["model_patch_size"] = small["patch_size"] * small["pooling_kernel_size"]
    if fields.get("pixel_shuffle_ratio"):  # its projector takes the MLP's width for that of the shuffled patches
        sizes["intermediate_size"] = round(small["hidden_size"] / fields["pixel_shuffle_ratio"] ** 2)
    if "intermediate_layers_indices" in fields and "vision_output_dim" in fields:  # those blocks' outputs, and the last
        sizes["vision_output_dim"] = small["hidden_size"] * (len(small["intermediate_layers_indices"]) + 1)
    return sizes


def _joint(fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    """The fields of a multimodal config that speak of its tower."""
    tower, small_tower = fields.get("vision_config"), small.get("vision_config")
    if not tower or not small_tower:
        return {}
    sizes: ConfigDict = {}
    if "out_hidden_size" in fields and "merge_size" in tower:
        sizes["out_hidden_size"] = small_tower["hidden_size"] * small_tower["merge_size"] ** 2
    if fields.get("image_grid_pinpoints") and small_tower["image_size"] != tower["image_size"]:
        sizes["image_grid_pinpoints"] = [[IMAGE_SIZE, IMAGE_SIZE], [IMAGE_SIZE, 2 * IMAGE_SIZE]]
    for name in ("vision_feature_layer", "vision_feature_layers"):
        if fields.get(name):
            sizes[name] = _within(fields[name], small_tower.get("num_hidden_layers", 1))
    if (adapter := small.get("adapter_config")) and adapter.get("vision_feature_layer"):
        layers = _within(adapter["vision_feature_layer"], small_tower["num_hidden_layers"] - 1)
        sizes["adapter_config"] = adapter | {"vision_feature_layer": layers}
    if fields.get("projector_patch_to_query_dict") and small_tower["image_size"] != tower["image_size"]:
        sizes["projector_patch_to_query_dict"] = {(IMAGE_SIZE // small_tower["patch_size"]) ** 2: 4}
        sizes["max_value_projector_patch_to_query_dict"] = 4
    return sizes


def _within(index: Any, depth: int) -> Any:
    """An index of a tower's hidden states, or a list of them, moved to the nearest that so many blocks give."""
    if isinstance(index, list | tuple):
        return [_within(one, depth) for one in index]
    return max(-depth, min(index, depth))
