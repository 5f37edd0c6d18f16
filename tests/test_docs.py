"""Runs the examples and the commands in the docs, on narrow models."""

import contextlib
import gzip
import json
import math
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import pytest
import torch.distributed.run
import transformers

from oslo.cli import make_parser
from oslo.cli.arguments import given_fields
from oslo.parallel.data.deepspeed_setup import skip_inference_all_reduce
from oslo.serving import DeployConfig
from tests.running.runs import command_on_rank
from tests.support.commands import printed_by
from tests.support.ranks import in_new_process
from tests.support.serving import call, running
from tools import reference

ROOT = Path(__file__).parents[1]
GPT2, CHAT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WITHOUT_TELEMETRY = {"CI": "1"}  # TRL's


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def on_model(example, folder):
    return example.replace('"openai-community/gpt2"', repr(str(folder)))


def execute(example, folder):
    if "import deepspeed" in example:
        __import__("deepspeed")
        skip_inference_all_reduce()
    with contextlib.chdir(folder), mock.patch.dict(os.environ, WITHOUT_TELEMETRY, OSLO_SKIP_CHECK="0"):
        exec(example, {"__name__": "__main__"})


@pytest.mark.parametrize(
    "example",
    examples("README.md") + examples("USAGE.md") + examples("docs/families.md"),
    ids=lambda example: example.partition("\n")[0].split()[-1],
)
def test_each_example_in_usage_runs(ranks, small_gpt2, tmp_path, example):
    launch = re.match(r"# (?:python|torchrun --nproc-per-node (\d+)) ", example)
    assert launch, "The first line must say how to start it."
    ranks.run(int(launch[1] or 1), execute, on_model(example, small_gpt2), tmp_path)


@pytest.mark.slow
def test_the_readme_example_runs_as_it_says(small_gpt2, tmp_path):
    (example,) = examples("README.md")
    assert "oslo" not in example
    (tmp_path / "train.py").write_text(on_model(example, small_gpt2))
    command = [sys.executable, "-m", *shlex.split(examples("README.md", "bash")[0], comments=True)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | WITHOUT_TELEMETRY, check=True, timeout=300)
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        for folder in (small_gpt2, tmp_path / "tuned")
    )
    assert all(0 < (after[name] - before[name]).abs().max() < 1e-3 for name in before)


def commands():
    """Of the shell snippets, as bash runs them with programs that only say how they were called."""
    snippets = [found for page in ("README.md", "USAGE.md") for found in examples(page, "bash")]
    said = "".join(f'{name}() {{ printf "%s\\t" {name} "$@"; echo; }}\n' for name in (*RUNNERS, "curl"))
    slurm = 'SLURM_NNODES=2 SLURM_JOB_ID=1 SLURM_JOB_NODELIST=a; scontrol() { echo a; }; srun() { shift; "$@"; }\n'
    script = ["bash", "-euc", said + slurm + "".join(snippets)]
    lines = subprocess.run(script, capture_output=True, text=True, check=True, env={"PATH": os.defpath}).stdout
    return [line.split("\t")[:-1] for line in dict.fromkeys(lines.splitlines())]


def run_oslo(words, ranks, models, folder):
    """For real, with a narrow model and a few records."""
    words = [str(models.get(word, word)) for word in words[1:]]
    if words[0] == "serve":
        return run_server(words)
    if words[0] == "plan":
        return in_new_process(printed_by, words)
    chats = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}] * 10
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    (folder / "config.yaml").write_text(f"model: {models[CHAT]}\ndata: chats.jsonl\n")
    (folder / "corpus").mkdir()
    (folder / "corpus/a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "Oslo"}'))
    if words[0] == "check":  # which starts ranks of its own
        return printed_by(words)
    if words[0] == "merge":
        ranks.run(
            2, execute, on_model(next(one for one in examples("USAGE.md") if "save.py" in one), models[GPT2]), folder
        )
    words += ["--model", str(models[GPT2]), "--steps", "1"] * (words[0] == "demo")
    size = math.prod(int(words[words.index(flag) + 1]) for flag in ("--tp", "--pp", "--nproc") if flag in words)
    if words[0] == "run":
        (folder / "train.py").write_text(on_model(examples("README.md")[0], models[GPT2]))
        return ranks.run(size, command_on_rank, words, folder)[0]
    return ranks.run(4 if words[0] == "demo" else size, printed_by, words, folder)[0]


def run_server(words):
    """And the request that the docs make of it."""
    (_, address, _, body), arguments = (
        next(one for one in commands() if one[0] == "curl"),
        make_parser().parse_args(words),
    )
    with running(DeployConfig(**given_fields(arguments, DeployConfig), port=0, max_context=200)) as server:
        return call(server.url, urlsplit(address).path, body)[1]["choices"]


def run_make(words, *_):
    return subprocess.run([*words, "--dry-run"], cwd=ROOT, capture_output=True, check=True).stdout


def run_pip(words, *_):
    """Installing takes minutes, and is how these tests came to run."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    return words[1:] in [["install", target] for target in (".", *(f".[{extra}]" for extra in extras))]


def run_torchrun(words, *_):
    """There is no second machine. tests/distributed has a job on two hosts."""
    return torch.distributed.run.parse_args(words[1:]).training_script == "train.py"


RUNNERS = {"oslo": run_oslo, "make": run_make, "pip": run_pip, "torchrun": run_torchrun}


@pytest.mark.parametrize(
    "words", [one for one in commands() if one[0] != "curl"], ids=lambda words: " ".join(words[:3])
)
def test_each_command_runs(ranks, small_gpt2, chatty, tmp_path, words):
    models = {GPT2: small_gpt2, CHAT: chatty, "EleutherAI/pythia-70m": small_gpt2}
    assert RUNNERS[words[0]](words, ranks, models, tmp_path)


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_generated_page_is_what_the_code_gives_now(name):
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == reference.PAGES[name](), "Run `make docs`."


def test_links_lead_to_files_and_headings():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text())]
    assert links
    for page, name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (page, anchor)
