"""Each example, on two ranks, ends with the weights of its stock form: the script with two or three lines changed."""

import contextlib
import os
import re
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import transformers

from tests.integrations.runs import assert_close, weights_in

EXAMPLES = Path(__file__).parents[2] / "examples"
# After its first step, GRPO samples other completions than in one process.
FLAGS = "--max_steps 1 --per_device_train_batch_size 8 --learning_rate 1e-3 --adam_epsilon 1e-5 --bf16 false"
OWN_FLAGS = {"trainer": "lines.txt", "sft": "", "dpo": "", "grpo": "--max_completion_length 8"}


def stock_form(script):
    script = script.replace("from oslo import", "from transformers import").replace("from oslo.trl", "from trl")
    return re.sub(
        r"from_pretrained_with_parallel\((.*), tensor_parallel_size=2\)\.fuse\(\)", r"from_pretrained(\1)", script
    )


def execute(script, words, folder):
    variables = mock.patch.dict(os.environ, CI="1", OSLO_ROLLOUTS="generate")  # no telemetry, and TRL's own samples
    with contextlib.chdir(folder), mock.patch.object(sys, "argv", ["example", *words]), variables:
        exec(script, {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_FLAGS)
def test_an_example_trains_as_its_stock_form_does(ranks, chatty, tmp_path, name):
    script = (EXAMPLES / f"{name}.py").read_text()
    (tmp_path / "lines.txt").write_text("".join(f"Ship number {number} left at dawn.\n" for number in range(30)))
    words = [*OWN_FLAGS[name].split(), *FLAGS.split(), "--model", str(chatty), "--output_dir"]
    ranks.run(2, execute, script, [*words, "ours"], tmp_path)
    execute(stock_form(script), [*words, "stock"], tmp_path)

    ours, stock = (weights_in(tmp_path / folder) for folder in ("ours", "stock"))
    if name == "dpo":  # an adapter starts from other random values than peft's
        assert {key: value.shape for key, value in ours.items()} == {key: value.shape for key, value in stock.items()}
        assert all(value.any() for value in ours.values())
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")
    else:
        assert_close(ours, stock)
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
