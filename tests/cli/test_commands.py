import re

import pytest

from oslo.cli import main
from tests.support.commands import printed_by


def test_info_shows_the_native_kernels(capsys):
    main(["info"])
    assert re.search(r"CPU kernels +native, \w+", capsys.readouterr().out)


def test_the_demo_trains_on_native_kernels_and_transformers_reloads_it(ranks, small_gpt2, tmp_path):
    printed = ranks.run(4, printed_by, ["demo", "--model", small_gpt2, "--steps", "5", "--output-dir", tmp_path])[0]
    assert "pipeline x data = 2 x 2 x 1" in printed and "Kernels: native" in printed and "rank 3 on cpu" in printed
    before, after, reloaded = map(float, re.search(r"loss: (\S+) -> (\S+)\n.* is (\S+)\.", printed).groups())
    assert after < before and reloaded == pytest.approx(after, abs=2e-4)


def test_the_demo_refuses_a_bad_layout_before_it_starts_ranks(small_gpt2, capsys):
    with pytest.raises(SystemExit, match="oslo: pipeline_parallel_size=3 needs more than the model's 2 blocks"):
        main(["demo", "--model", str(small_gpt2), "--pp", "3"])
    assert "Starting" not in capsys.readouterr().out
