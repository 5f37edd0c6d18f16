"""Under FSDP2 each replica writes its own rows, and no rank waits for long or reads a file back."""

import json
import shutil
import warnings
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from oslo.checkpoint import checksums, pace, tensor_file
from oslo.training import Trainer
from tests.checkpoint.test_split import SAMPLE, edit_manifest, load, merged, parts
from tests.support import models
from tests.support.compare import assert_same, error_from, weights
from tests.support.models import Layout
from tests.support.training import config_for, records

LLAMA, QWEN3 = "LlamaForCausalLM", "Qwen3MoeForCausalLM"
TWO = Layout(1, 1, 2)


def save(folder, name, layout, shard_size=None):
    model = models.sharded(name, layout, fsdp={"fsdp": True, "fsdp_shard_size": shard_size})
    model.save_pretrained_with_parallel(folder)


@pytest.mark.parametrize(
    ("name", "layout", "shard_size", "files", "version"),
    [
        (LLAMA, TWO, None, 2, 1),
        (LLAMA, Layout(2, 1, 2), None, 4, 3),
        (LLAMA, Layout(1, 1, 4), 2, 2, 1),
        (LLAMA, Layout(1, 2, context=2), None, 4, 1),
        (QWEN3, Layout(1, 1, 4, expert=2), None, 4, 1),
        (QWEN3, Layout(1, 1, 4, expert=4), 2, 4, 1),
    ],
    ids=str,
)
def test_the_replicas_files_hold_each_element_once(ranks, tmp_path, name, layout, shard_size, files, version):
    ranks.run(layout.size, save, tmp_path, name, layout, shard_size)
    whole = models.plain(name)
    sizes = [sum(tensor.numel() for tensor in load_file(file).values()) for file in parts(tmp_path)]
    assert len(sizes) == files and sum(sizes) == whole.num_parameters() and max(sizes) < 0.6 * sum(sizes)
    assert (json.loads((tmp_path / "oslo_split.json").read_text())["version"] == 3) == (version == 3)
    assert_same(ranks.run(2, load, tmp_path, Layout(2, 1), name), weights(whole), tolerance=0)
    assert_same([merged(tmp_path, name)], weights(whole), tolerance=0)


def test_format_version_3_loads_and_merges_unless_rows_are_missing(ranks, tmp_path):
    """Each element of the sample holds its own index, plus 1000 for each parameter that sorts before its own."""
    folder = shutil.copytree(SAMPLE.with_name("split-v3"), tmp_path / "sample")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(folder))
    for number, (_, parameter) in enumerate(sorted(model.named_parameters())):
        parameter.data = 1000.0 * number + torch.arange(parameter.numel()).view_as(parameter)
    assert_same(ranks.run(2, load, folder, Layout(1, 2)), weights(model), tolerance=0)
    assert_same([merged(folder)], weights(model), tolerance=0)

    def drop_a_part(manifest):
        entry = manifest["tensors"]["transformer.h.0.mlp.c_fc.weight"]
        del entry["parts"][entry["rows"].popitem()[0]]

    edit_manifest(drop_a_part)(folder)
    assert "do not cover it exactly once" in ranks.run(1, error_from, load, folder, Layout(1, 1))[0]


def save_on_own_disk(root):
    with warnings.catch_warnings(record=True, action="always") as warned:
        save(root / str(dist.get_rank()), LLAMA, TWO)
    return ["Not all the ranks see" in str(one.message) for one in warned].count(True)


def test_without_a_shared_disk_the_first_replica_writes_it_all_and_says_so(ranks, tmp_path):
    assert ranks.run(2, save_on_own_disk, tmp_path) == [1, 0]
    assert_same(ranks.run(1, load, tmp_path / "0", Layout(1, 1), LLAMA), weights(models.plain(LLAMA)), tolerance=0)


def watched_checkpoint(folder, engine):
    """The most tensors that rank 0 writes between two meetings of the ranks, their total, and the files read back."""
    layout = Layout(1, 1, 2)
    model = models.sharded(LLAMA, layout, fsdp={"fsdp": engine == "fsdp"})
    trainer = Trainer(model, config_for(layout, folder, max_steps=1), records())
    trainer.train()
    written, at_meetings, to_bytes, meet = [], [0], tensor_file._bytes, pace.all_gather_objects
    with (
        mock.patch.object(pace, "STRIDE", 4096),
        mock.patch.object(tensor_file, "_bytes", lambda name, *given: written.append(name) or to_bytes(name, *given)),
        mock.patch.object(pace, "all_gather_objects", lambda *given: at_meetings.append(len(written)) or meet(*given)),
        mock.patch.object(checksums, "_read_back", wraps=checksums._read_back) as read_back,
    ):
        trainer.save_checkpoint(folder / "saved")
    trainer.load_checkpoint(folder / "saved")  # which compares the checksums
    longest = max(later - earlier for earlier, later in pairwise(at_meetings))
    return longest, len(written), {call.args[0].suffix for call in read_back.call_args_list}


@pytest.mark.parametrize("engine", ["fsdp", "ddp"])
def test_the_ranks_keep_meeting_and_take_checksums_as_they_write(ranks, tmp_path, engine):
    (longest, total, read_back), (_, by_second, _) = ranks.run(2, watched_checkpoint, tmp_path, engine)
    assert longest < total / 8 and by_second == (total if engine == "fsdp" else 0)
    assert read_back == {".json", ".pt"}
