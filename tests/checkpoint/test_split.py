"""Split checkpoints: they load at any layout, and a damaged one is named."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import oslo
from oslo.checkpoint import save as saving
from oslo.cli import main
from tests.support import models
from tests.support.compare import assert_same, error_from, weights
from tests.support.models import LANGUAGE_MODELS, Layout

NAME = "GPT2LMHeadModel"
SAMPLE = Path(__file__).parent / "samples" / "split-v1"


def save(folder, layout, name=NAME, dtype=torch.float32, options=None, **overrides):
    models.sharded(name, layout, **overrides).to(dtype).save_pretrained_with_parallel(folder, **options or {})


def load(folder, layout, name=NAME, **options):
    return weights(getattr(oslo, name).from_pretrained_with_parallel(folder, **layout.arguments, **options))


def merged(folder, name=NAME):
    main(["merge", str(folder), str(folder / "merged")])
    model, report = getattr(transformers, name).from_pretrained(folder / "merged", output_loading_info=True)
    assert not any(report.values())
    return weights(model)


@st.composite
def layouts(draw, most_tensor_ranks):
    size = draw(st.integers(1, 4))
    tensor = draw(st.sampled_from([n for n in range(most_tensor_ranks, 0, -1) if size % n == 0]))
    stages = draw(st.sampled_from([n for n in range(size, 0, -1) if size // tensor % n == 0]))
    schedule = draw(st.sampled_from(["1f1b", "interleaved", "zero_bubble"] if stages == 2 else ["1f1b"]))
    return Layout(tensor, stages, size // tensor // stages, schedule)


@st.composite
def journeys(draw):
    name = draw(st.sampled_from([*LANGUAGE_MODELS, "GPT2DoubleHeadsModel"]))
    overrides = {"vocab_size": draw(st.integers(4, 40)), "tie_word_embeddings": draw(st.booleans())}
    if "Llama" in name:
        overrides["num_key_value_heads"] = draw(st.sampled_from([1, 2, 3, 6]))
    two = layouts(4 if "Llama" in name else 3)
    return name, overrides, draw(st.sampled_from([torch.float32, torch.bfloat16])), draw(two), draw(two)


@settings(derandomize=True, deadline=None, database=None, max_examples=5)
@given(journey=journeys())
@example(journey=("LlamaForCausalLM", {"vocab_size": 102}, torch.float32, Layout(2, 1), Layout(4, 1)))
@example(journey=("LlamaForCausalLM", {"vocab_size": 102}, torch.float32, Layout(4, 1), Layout(2, 1)))
@example(journey=(NAME, {}, torch.float32, Layout(2, 2), Layout(1, 1)))
def test_what_one_layout_saves_any_other_loads_and_merge_joins(ranks, journey):
    check_journey(ranks, journey)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(journey=journeys())
def test_the_same_holds_for_many_more_models_and_layouts(ranks, journey):
    check_journey(ranks, journey)


def check_journey(ranks, journey):
    name, overrides, dtype, first, second = journey
    whole = models.plain(name, **overrides).to(dtype)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        ranks.run(first.size, save, folder, first, name, dtype, **overrides)
        assert_same(ranks.run(second.size, load, folder, second, name), weights(whole), tolerance=0)
        assert_same([merged(folder, name)], weights(whole), tolerance=0)
        stored = [tensor for file in folder.glob("*.safetensors") for tensor in load_file(file).values()]
        assert sum(tensor.numel() for tensor in stored) == whole.num_parameters()


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    ranks.run(4, save, folder := tmp_path_factory.mktemp("split"), Layout(2, 2))
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def parts(folder):
    return sorted(folder.glob("*.safetensors"))


def test_the_folder_has_a_file_for_each_rank_and_no_pickle(saved):
    others = {path.name for path in saved.iterdir()} - {path.name for path in parts(saved)}
    assert len(parts(saved)) == 4 and others == {"config.json", "generation_config.json", "oslo_split.json"}


def test_format_version_1_loads_and_merges(ranks, tmp_path):
    """Each element of the sample holds its own index, plus 1000 for each parameter that sorts before its own."""
    folder = shutil.copytree(SAMPLE, tmp_path / "sample")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(folder))
    for number, (_, parameter) in enumerate(sorted(model.named_parameters())):
        parameter.data = 1000.0 * number + torch.arange(parameter.numel()).view_as(parameter)
    for layout in (Layout(1, 1), Layout(2, 1)):
        assert_same(ranks.run(layout.size, load, folder, layout), weights(model), tolerance=0)
    assert_same([merged(folder)], weights(model), tolerance=0)


def test_loading_takes_a_dtype_and_a_new_vocabulary(ranks, saved):
    expected = models.plain(NAME).bfloat16()
    expected.resize_token_embeddings(60)
    options = {"dtype": torch.bfloat16, "resize_token_embeddings": 60}
    assert_same(ranks.run(3, load, saved, Layout(3, 1), **options), weights(expected), tolerance=0)


def edit_manifest(edit):
    def damage(folder):
        manifest = json.loads((folder / "oslo_split.json").read_text())
        edit(manifest)
        (folder / "oslo_split.json").write_text(json.dumps(manifest))

    return damage


def from_another_save(folder):
    file = parts(folder)[3]
    file.write_bytes(file.read_bytes().replace(file.name.split("-")[1].encode(), b"0" * 8))


def overwritten(folder):
    with parts(folder)[3].open("r+b") as file:
        file.write(b"\xff" * 64)


def entry(manifest):
    return manifest["tensors"]["transformer.wte.weight"]


DAMAGE = {
    "-00003.safetensors is missing": lambda folder: parts(folder)[3].unlink(),
    "-00003.safetensors is truncated": lambda folder: os.truncate(parts(folder)[3], 5000),
    "-00003.safetensors does not belong to this checkpoint: it was saved as": from_another_save,
    "-00003.safetensors does not belong": lambda folder: shutil.copy(parts(folder)[0], parts(folder)[3]),
    "-00003.safetensors is damaged": overwritten,
    "oslo_split.json is damaged or incomplete": lambda folder: os.truncate(folder / "oslo_split.json", 500),
    "has format version 4": edit_manifest(lambda manifest: manifest.update(version=4)),
    "do not cover it exactly once": edit_manifest(lambda manifest: entry(manifest)["parts"].popitem()),
    "does not match oslo_split.json": edit_manifest(lambda manifest: entry(manifest).update(dtype="F16")),
    "safetensors file in its folder": edit_manifest(lambda manifest: manifest["files"].update({"../x.safetensors": 1})),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_named_on_every_rank_and_by_merge(ranks, folder, message):
    DAMAGE[message](folder)
    errors = ranks.run(2, error_from, load, folder, Layout(1, 2))
    assert all(message in error for error in errors), errors
    with pytest.raises(SystemExit, match=message):
        merged(folder)
    assert not list(folder.glob("merged/*"))


def test_merge_takes_the_tokenizer_along_and_may_write_in_place(folder, tmp_path):
    (folder / "tokenizer.json").write_text("{}")
    main(["merge", str(folder), str(tmp_path / "out"), "--max-shard-size", "20KB"])
    assert (tmp_path / "out/tokenizer.json").is_file() and len(parts(tmp_path / "out")) > 2
    main(["merge", str(folder), str(folder)])
    for place in (folder, tmp_path / "out"):
        assert_same([weights(transformers.GPT2LMHeadModel.from_pretrained(place))], weights(models.plain(NAME)), 0)
    with pytest.raises(SystemExit, match="it is merged already"):
        main(["merge", str(folder), str(tmp_path / "again")])


def test_variants_lie_side_by_side(ranks, folder):
    ranks.run(2, save, folder, Layout(2, 1), dtype=torch.bfloat16, options={"variant": "bf16"})
    whole = models.plain(NAME)
    assert_same(ranks.run(1, load, folder, Layout(1, 1), dtype=torch.float32), weights(whole), tolerance=0)
    assert_same(ranks.run(1, load, folder, Layout(1, 1), variant="bf16"), weights(whole.bfloat16()), tolerance=0)


def pushed(folder):
    with mock.patch.object(saving, "HfApi", autospec=True) as api:
        save(folder, Layout(2, 1), options={"push_to_hub": True, "repo_id": "someone/model"})
    hub = api.return_value
    return [call.args for call in hub.create_repo.mock_calls], [
        call.kwargs["allow_patterns"] for call in hub.upload_folder.mock_calls
    ]


def test_rank_0_pushes_the_checkpoint_and_nothing_else_in_the_folder(ranks, tmp_path):
    (tmp_path / "private.txt").touch()
    results = ranks.run(2, pushed, tmp_path)
    assert results == [([("someone/model",)], [sorted({*os.listdir(tmp_path)} - {"private.txt"})]), ([], [])]


def save_on_rank_0_then_on_all(folder, merging):
    model, error = models.sharded(NAME, Layout(2, 1)), None
    if dist.get_rank() == 0:
        started, real = time.monotonic(), time.monotonic
        with mock.patch("time.monotonic", lambda: started + 50 * (real() - started)):
            error = error_from(model.save_pretrained_with_parallel, folder, merging)
        assert not folder.exists()
    dist.barrier()
    model.save_pretrained_with_parallel(folder, merging)
    return error


@pytest.mark.parametrize("merging", [False, True], ids=["split", "merged"])
def test_a_save_on_rank_0_alone_says_so_and_the_next_one_works(ranks, tmp_path, merging):
    error, _ = ranks.run(2, save_on_rank_0_then_on_all, tmp_path / "out", merging)
    assert "ranks [1] did not call the save" in error and "if rank == 0" in error
    assert_same(ranks.run(1, load, tmp_path / "out", Layout(1, 1)), weights(models.plain(NAME)), tolerance=0)


def patience_of_each_rank(folder):
    with mock.patch.object(saving, "absent_ranks", wraps=saving.absent_ranks) as roll_call:
        save(folder, Layout(2, 1))
    return roll_call.call_args.args[-1]


def test_rank_0_gives_up_well_before_the_timeout_and_the_others_wait_for_it(ranks, tmp_path):
    assert ranks.run(2, patience_of_each_rank, tmp_path) == [10, Layout(2, 1).arguments["timeout"]]


def save_without_a_shared_disk(root, merging):
    return error_from(save, root / str(dist.get_rank()), Layout(1, 2), options={"save_with_merging": merging})


def test_only_the_merged_form_works_without_a_shared_disk(ranks, tmp_path):
    assert all(
        "folder that all ranks share" in error for error in ranks.run(2, save_without_a_shared_disk, tmp_path, False)
    )
    assert ranks.run(2, save_without_a_shared_disk, tmp_path, True) == ["no error"] * 2
    assert_same(ranks.run(1, load, tmp_path / "0", Layout(1, 1)), weights(models.plain(NAME)), tolerance=0)
