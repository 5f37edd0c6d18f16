"""A command says what it is doing before it imports torch, which alone takes seconds."""

import subprocess
import sys

import pytest

from oslo.progress import announce

ENDS_AT_TORCH = """import os, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] in ("torch", "transformers") and os._exit(3))
from oslo.cli import main
main(sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("demo --model org/name", "Fetching org/name..."),
        ("plan org/name --gpus 1 --gpu-memory 8GB --json", "Tracing org/name at the layouts that may fit..."),
        ("check org/name", "Running a tiny copy of org/name against plain transformers..."),
        ("preprocess a.txt --tokenizer org/name --output b", "Loading the tokenizer of org/name..."),
        ("run --nproc 1 -m json.tool", "Starting one rank..."),
        ("train --model org/name --data a.txt", "Preparing the data for org/name..."),
        ("merge org/name b", "Merging org/name..."),
        ("serve org/name", "Loading org/name..."),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_command_speaks_first_and_leaves_its_output_alone(tmp_path, words, said):
    command = [sys.executable, "-c", ENDS_AT_TORCH, *words.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr.splitlines()) == (3, "", [said])


def test_only_the_first_rank_speaks(monkeypatch, capsys):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        announce(f"Work of rank {rank}")
    assert capsys.readouterr().err == "Work of rank 0...\n"
