"""Runs the Python examples in the docs, on a narrow model in place of GPT-2."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from oslo.integrations.deepspeed import skip_inference_all_reduce

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def on_model(example, folder):
    return example.replace('"openai-community/gpt2"', repr(str(folder)))


def execute(example, folder):
    if "import deepspeed" in example:
        __import__("deepspeed")
        skip_inference_all_reduce()
    with contextlib.chdir(folder):
        exec(example, {"__name__": "__main__"})


@pytest.mark.parametrize(
    "example",
    examples("USAGE.md") + examples("docs/families.md"),
    ids=lambda example: example.partition("\n")[0].split()[-1],
)
def test_each_example_in_usage_runs(ranks, small_gpt2, tmp_path, example):
    launch = re.match(r"# (?:python|torchrun --nproc-per-node (\d+)) ", example)
    assert launch, "The first line must say how to start it."
    ranks.run(int(launch[1] or 1), execute, on_model(example, small_gpt2), tmp_path)


def test_the_readme_example_runs_under_torchrun(small_gpt2, tmp_path):
    (example,) = examples("README.md")
    (tmp_path / "train.py").write_text(on_model(example, small_gpt2))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    subprocess.run([*torchrun, *example.partition("\n")[0].split()[2:]], cwd=tmp_path, check=True, timeout=300)
    assert (tmp_path / "outputs/tuned/model.safetensors").is_file()


def test_links_lead_to_files():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and not [link for link in links if not link.exists()]
