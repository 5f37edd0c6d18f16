import pytest
import torch
import transformers

from tests.support import models
from tests.support.compare import backward, error_from
from tests.support.models import LANGUAGE_MODELS, LAYOUTS, Layout

NAME = "GPT2LMHeadModel"


def step_save_and_step(name, layout, folder, **options):
    model = models.sharded(name, layout, fused=layout is not None).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    backward(model, models.labelled(name))
    optimizer.step()
    model.save_pretrained(folder, **options)
    return backward(model, models.labelled(name))


def reload(name, folder):
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.state_dict()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (NAME, Layout(2, 2)),
        *(
            pytest.param(name, Layout(2, 2), marks=pytest.mark.slow)
            for name in [*LANGUAGE_MODELS[1:], "GPT2DoubleHeadsModel"]
        ),
        *((NAME, layout) for layout in (*LAYOUTS[:2], Layout(2, 1, 2))),
        ("LlamaForCausalLM", Layout(4, 1)),
    ],
    ids=str,
)
def test_a_merged_save_is_the_folder_that_transformers_writes(ranks, tmp_path, name, layout):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    expected = step_save_and_step(name, None, theirs)
    torch.testing.assert_close(ranks.run(layout.size, step_save_and_step, name, layout, ours), [expected] * layout.size)
    torch.testing.assert_close(reload(name, ours), reload(name, theirs))
    assert sorted(path.name for path in ours.iterdir()) == sorted(path.name for path in theirs.iterdir())
    assert (ours / "config.json").read_text() == (theirs / "config.json").read_text()


def save(folder, **options):
    models.sharded(NAME, Layout(1, 2)).save_pretrained_with_parallel(folder, save_with_merging=True, **options)


def test_saving_again_replaces_the_weights_and_nothing_else(ranks, tmp_path):
    step_save_and_step(NAME, None, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    ranks.run(2, save, tmp_path, max_shard_size="20KB")
    torch.testing.assert_close(reload(NAME, tmp_path), models.plain(NAME).state_dict(), rtol=0, atol=0)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_file_is_not_taken_for_a_folder(ranks, tmp_path):
    (tmp_path / "file").touch()
    assert all("which is a file" in error for error in ranks.run(2, error_from, save, tmp_path / "file"))
