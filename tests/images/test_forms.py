"""Each form in which processors batch images: cutting it by row, and joining it from records."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from oslo.families.image_inputs import Images, joined_images

PICTURES = [
    Image.fromarray(np.random.RandomState(0).randint(256, size=(*shape, 3), dtype=np.uint8))
    for shape in [(32, 16), (16, 16), (48, 32), (16, 48)]
]
ROWS = [PICTURES[:1], [], PICTURES[1:]]
_SQUARE = {"height": 16, "width": 16}


def real_tiles(inputs):
    return [int(inputs["pixel_values"].flatten(2).any(2).sum())]


# The processor's class and settings, and the tokens of each image in what it gives.
PROCESSORS = {
    "by image": ("CLIP", {"size": _SQUARE, "crop_size": _SQUARE}, lambda inputs: [4] * len(inputs["pixel_values"])),
    "patches and a grid": (
        "Qwen2VL",
        {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}},
        lambda inputs: (inputs["image_grid_thw"].prod(-1) // 4).tolist(),
    ),
    "padded, with sizes": (
        "Pixtral",
        {"patch_size": {"height": 8, "width": 8}, "size": {"longest_edge": 64}},
        lambda inputs: (torch.as_tensor(inputs["image_sizes"]).prod(-1) // 64).tolist(),
    ),
    "patches and their positions": (
        "Gemma4",
        {"patch_size": 2, "pooling_kernel_size": 1, "max_soft_tokens": 70},
        lambda inputs: (inputs["image_position_ids"] >= 0).all(-1).sum(-1).tolist(),
    ),
    "tiles by row": (
        "Idefics3",
        {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
        real_tiles,
    ),
}


def image_tokens(rows):
    """Each row is a list of lengths, of runs that one other token follows."""
    marks = [[False, *(mark for run in runs for mark in [*[True] * run, False])] for runs in rows]
    return pad_sequence(list(map(torch.tensor, marks)), batch_first=True)


def assert_same_but_for_padding(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        inner = (slice(None), *map(slice, value.shape[1:]))
        assert torch.equal(found[name][inner], value) and found[name].count_nonzero() == value.count_nonzero(), name


@pytest.mark.parametrize("form", PROCESSORS)
def test_a_processors_batch_is_cut_into_what_it_gives_each_row_and_joined_from_that(form):
    name, settings, tokens_of = PROCESSORS[form]
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)

    def process(rows):
        given = rows if form == "tiles by row" else [picture for row in rows for picture in row]
        processed = processor(given, return_tensors="pt")
        return {name: torch.as_tensor(processed[name]) for name in processed if name.startswith(("pixel", "image"))}

    alone = [process([row]) if row else {} for row in ROWS]
    adjacent = image_tokens([[sum(tokens_of(one))] if one else [] for one in alone])
    joined = joined_images([{"input_ids": torch.arange(5), **one} for one in alone])
    assert_same_but_for_padding(joined, process([row for row in ROWS if row]))
    for whole in (process(ROWS), joined):
        images = Images(whole, adjacent)
        assert_same_but_for_padding(images.of_rows(0, 1), alone[0])
        assert images.of_rows(1, 2)["pixel_values"] is None
        assert_same_but_for_padding(images.of_rows(2, 3), alone[2])


def numbered(*shape):
    return torch.arange(1.0, np.prod(shape) + 1).view(shape)


@pytest.mark.parametrize(
    ("arguments", "runs", "second_row"),
    [
        pytest.param(
            {"pixel_values": numbered(3, 2, 3, 4, 4), "image_sizes": torch.tensor([[9, 5], [5, 9], [7, 7]])},
            [[11], [13, 6]],
            {"pixel_values": np.s_[1:], "image_sizes": np.s_[1:]},
            id="tokens in no proportion to the size",
        ),
        pytest.param(
            {"pixel_values": numbered(2, 2, 3, 4, 4), "image_sizes": torch.tensor([[9, 5], [5, 9]])},
            [[], [13, 6]],
            {"pixel_values": np.s_[:], "image_sizes": np.s_[:]},
            id="as many tiled images as rows",
        ),
        pytest.param(
            {
                "pixel_values": numbered(3, 2, 3, 4, 4),
                "image_sizes": torch.tensor([[9, 5]] * 3),
                "batch_num_images": torch.tensor([1, 2]),
            },
            [[11], [10]],
            {"pixel_values": np.s_[1:], "image_sizes": np.s_[1:], "batch_num_images": np.s_[1:]},
            id="counts by row",
        ),
        pytest.param(
            {"pixel_values": numbered(3, 3, 4, 4), "local": numbered(3, 3, 2, 2), "num_local_patches": [2, 0, 1]},
            [[9], [5, 7]],
            {"pixel_values": np.s_[1:], "local": np.s_[2:], "num_local_patches": np.s_[1:]},
            id="as many crops as images",
        ),
        pytest.param(
            {"pixel_values": numbered(1, 3, 2, 32), "target_sizes": torch.tensor([[2, 2], [4, 2], [2, 2]])},
            [[1], [3]],
            {"pixel_values": np.s_[..., 8:], "target_sizes": np.s_[1:]},
            id="a strip",
        ),
        pytest.param(
            {
                "pixel_values": numbered(7, 4, 12),
                "image_token_pooling": torch.arange(44).view(11, 4),
                "image_grids": torch.tensor([[1, 1, 1, 2], [1, 1, 2, 2], [1, 1, 2, 1]]),
                "image_num_crops": torch.tensor([2, 3, 2]),
            },
            [[1, 2], [1, 2, 2, 1, 1, 1]],
            {
                "pixel_values": np.s_[2:],
                "image_token_pooling": np.s_[3:],
                "image_grids": np.s_[1:],
                "image_num_crops": np.s_[1:],
            },
            id="crops, and indices by token",
        ),
    ],
)
def test_rarer_forms_are_cut_by_row(arguments, runs, second_row):
    found = Images(arguments, image_tokens(runs)).of_rows(1, 2)
    torch.testing.assert_close(found, {name: arguments[name][part] for name, part in second_row.items()})


def test_strips_are_joined_end_to_end_and_lone_images_are_left_to_be_stacked():
    strip = {"input_ids": [1, 2, 3], "pixel_values": numbered(1, 3, 2, 8), "target_sizes": [[2, 2]]}
    assert joined_images([strip, strip])["pixel_values"].shape == (1, 3, 2, 16)
    assert not joined_images([{"input_ids": [1], "pixel_values": numbered(3, 4, 4), "pixel_mask": torch.ones(4, 4)}])


def test_what_fits_no_form_is_refused():
    pixels = {"pixel_values": numbered(3, 3, 4, 4)}
    with pytest.raises(ValueError, match="11 image tokens do not fit its 3 images"):
        Images(pixels, image_tokens([[4], [4, 3]]))
    with pytest.raises(ValueError, match="which of the 5 entries of other"):
        Images(pixels | {"other": numbered(5, 2)}, image_tokens([[4], [4, 4]])).of_rows(0, 1)
