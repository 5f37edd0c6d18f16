"""Every command and recipe, and a whole training job, on models that a Hub has in several files."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers

import oslo
from oslo.parallel.data.deepspeed_setup import skip_inference_all_reduce
from oslo.training import TrainConfig
from tests.checkpoint.folders import assert_same_tensors, json_in, tensors_in, write_in_files
from tests.support import models
from tests.support.commands import printed_by
from tests.support.compare import assert_same, weights
from tests.support.hub import TOKEN
from tests.support.kernels import ARE_BUILT, Recorder
from tests.support.models import Layout
from tests.support.published import checkpoint_named, write_published
from tests.support.serving import call

ROOT = Path(__file__).parents[2]
RECIPES = sorted(ROOT.glob("examples/recipes/*.yaml"))
CHATS = ROOT / "examples/recipes/chats.jsonl"
MODEL, ADAPTER, SPLIT = "commands/model", "commands/adapter", "commands/split"
WAYS = ["online", "offline", "pinned"]


def write_model(folder, tokenizer_source, name="LlamaForCausalLM", **sizes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_source)
    tokenizer.save_pretrained(folder)
    model = models.plain(name, vocab_size=len(tokenizer), num_hidden_layers=4, max_position_embeddings=1024, **sizes)
    model.save_pretrained(folder, max_shard_size="60KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return model


def save_split(source, target):
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(source, **Layout(2, 1).arguments)
    model.save_pretrained_with_parallel(target)


@pytest.fixture(scope="module")
def files(ranks, chatty, tmp_path_factory):
    """Folders with a model, an adapter for it, and its split checkpoint."""
    root = tmp_path_factory.mktemp("published")
    model = write_model(root / "model", chatty)
    model.name_or_path = MODEL
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(root / "adapter", save_embedding_layers=False)
    ranks.run(2, save_split, root / "model", root / "split")
    return root


@pytest.fixture
def run(request, hub, client, files, tmp_path):
    """Gives what `command(client, revision)` returns for the repository `name`, reached in the way of the test."""

    def run(name, command):
        commits = {
            f"commands/{kind}": hub.publish(f"commands/{kind}", files / kind) for kind in ("model", "adapter", "split")
        }
        if request.param == "pinned":
            hub.publish(name, tmp_path / "an empty commit")
            return command(client, commits[name])
        result = command(client, None)
        assert max(hub.downloads.values()) == 1
        if request.param == "online":
            return result
        hub.reset()
        result = command(replace(client, is_offline=True), None)
        assert hub.requests == 0
        return result

    return run


in_every_way = pytest.mark.parametrize("run", WAYS, indirect=True)


def revision_flag(revision):
    return ["--revision", revision] if revision else []


def model_args_flag(revision):
    return ["--model-args", json.dumps({"revision": revision})] if revision else []


def in_a_new_process(client, *words, cwd=None):
    """For the commands that start ranks of their own."""
    command = [sys.executable, "-m", "oslo", *map(str, words)]
    done = subprocess.run(command, env=client.environment, cwd=cwd, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@in_every_way
def test_merge_of_a_split_checkpoint(run, files, tmp_path):
    run(SPLIT, lambda client, at: client.call(printed_by, ["merge", SPLIT, tmp_path / "out", *revision_flag(at)]))
    assert_same_tensors(tmp_path / "out", files / "model")
    assert json_in(tmp_path / "out", "tokenizer.json") == json_in(files / "model", "tokenizer.json")


@in_every_way
def test_merge_of_an_adapter(ranks, run, files, tmp_path):
    words = ["merge", ADAPTER, tmp_path / "out"]
    run(ADAPTER, lambda client, at: ranks.run(1, client.call, printed_by, [*words, *revision_flag(at)]))
    base = transformers.AutoModelForCausalLM.from_pretrained(files / "model")
    expected = peft.PeftModel.from_pretrained(base, files / "adapter").merge_and_unload().state_dict()
    assert_same([tensors_in(tmp_path / "out")], dict(expected))
    assert (tmp_path / "out/tokenizer.json").is_file()


@in_every_way
def test_preprocess(run, tmp_path):
    (tmp_path / "text.txt").write_text("Oslo\n")
    words = ["preprocess", tmp_path / "text.txt", "--tokenizer", MODEL, "--output", tmp_path / "tokens"]
    run(MODEL, lambda client, at: client.call(printed_by, [*words, *revision_flag(at)]))
    assert (tmp_path / "tokens.bin").stat().st_size == 2 * len("Oslo.")


TRAIN = ["train", "--model", MODEL, "--data", CHATS, "--max-steps", 1, "--trainset-rate", 0, "--report-to", "csv"]


@pytest.mark.sampled(every=3)
@in_every_way
def test_train_under_a_launcher(ranks, run, files, tmp_path):
    words = [*TRAIN, "--tp", 2, "--peft-type", "all", "--output-dir", tmp_path / "out"]
    run(MODEL, lambda client, at: ranks.run(2, client.call, printed_by, [*words, *model_args_flag(at)]))
    assert tensors_in(tmp_path / "out").keys() == tensors_in(files / "model").keys()


@pytest.mark.slow
@in_every_way
def test_train_an_adapter_further_on_ranks_of_its_own(run, tmp_path):
    words = [*TRAIN, "--tp", 2, "--adapter", ADAPTER, "--output-dir", tmp_path / "out"]
    run(MODEL, lambda client, at: in_a_new_process(client, *words, *model_args_flag(at)))
    assert json_in(tmp_path / "out", "adapter_config.json")["base_model_name_or_path"] == MODEL


@pytest.mark.parametrize("run", ["online"], indirect=True)
def test_train_says_how_to_go_on_from_a_model_that_is_an_adapter(run):
    with pytest.raises(SystemExit, match=f"set model to {MODEL} and adapter to {ADAPTER}"):
        run(ADAPTER, lambda client, _: client.call(printed_by, [*TRAIN, "--model", ADAPTER, "--tokenizer", MODEL]))


@pytest.mark.slow
@in_every_way
def test_plan_and_check_read_no_weights(hub, run):
    def both(client, at):
        plan = in_a_new_process(client, "plan", MODEL, "--gpus", 1, "--gpu-memory", "8GB", *revision_flag(at))
        assert not at or at in plan
        return plan + in_a_new_process(client, "check", MODEL, "--tp", 2, *revision_flag(at))

    printed = run(MODEL, both)
    assert f"oslo train --data FILE --model {MODEL}" in printed and "Passed" in printed
    assert set(+hub.downloads) <= {(MODEL, "config.json")}


@pytest.mark.slow
@in_every_way
def test_demo(run, tmp_path):
    words = ["demo", "--model", MODEL, "--tp", 2, "--steps", 1, "--output-dir", tmp_path / "out"]
    assert "Reloaded by plain" in run(MODEL, lambda client, at: in_a_new_process(client, *words, *revision_flag(at)))


@pytest.mark.slow
@in_every_way
@pytest.mark.parametrize("name", [MODEL, ADAPTER])
def test_serve(run, files, name):
    def answer(client, revision):
        command = [sys.executable, "-m", "oslo", "serve", name, "--tp", "2", "--port", "0", *model_args_flag(revision)]
        with subprocess.Popen(command, env=client.environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                url = next(found[1] for line in process.stdout if (found := re.search(r" at (http\S+)", line)))
                return call(url, "completions", {"prompt": "Oslo", "max_tokens": 6, "temperature": 0})[1]
            finally:
                process.terminate()

    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(files / "model")
    if name == ADAPTER:
        model = peft.PeftModel.from_pretrained(model, files / "adapter")
    tokens = model.generate(**tokenizer("Oslo", return_tensors="pt"), max_new_tokens=6)[0, 4:]
    assert run(name, answer)["choices"][0]["text"] == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_starts(hub, client, chatty, tmp_path, path):
    """On a small model under the recipe's name, gated as Llama is, with at most two ranks on each axis."""
    config = TrainConfig.from_file(path)
    if checkpoint := checkpoint_named(config.model):
        tokenizer = transformers.AutoTokenizer.from_pretrained(chatty)
        form = "mxfp4" if checkpoint.low_precision == "mxfp4" else None  # the others' have names of their own
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 256}
        write_published(checkpoint, tmp_path / "model", tokenizer, form=form, **sizes)
    else:
        write_model(tmp_path / "model", chatty)
    hub.publish(config.model, tmp_path / "model", is_gated="llama" in config.model)
    client.home.mkdir()
    (client.home / "token").write_text(TOKEN)
    sizes = [
        word for axis in ("pp", "cp", "ep", "dp") for word in (f"--{axis}", min(2, getattr(config, f"{axis}_size")))
    ]
    words = ["train", path, "--data", CHATS, "--max-steps", 1, "--max-seq-len", 256, "--trainset-rate", 0, *sizes]
    assert "Saved the" in in_a_new_process(client, *words, cwd=tmp_path)
    assert max(hub.downloads.values()) == 1


GPT_J = "GPTJForCausalLM"
SGD = {"lr": 0.1, "momentum": 0.5}


def batches():
    return [models.labelled(GPT_J, rows=4, seed=seed, side="right") for seed in range(3)]


def train_under_deepspeed(name, target):
    import deepspeed

    model = oslo.GPTJForCausalLM.from_pretrained_with_parallel(
        name, micro_batch_size=2, **Layout(2, 2).arguments
    ).fuse()
    settings = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 1.0, "zero_allow_untested_optimizer": True}
    settings["zero_optimization"] = {"stage": 1, "reduce_bucket_size": 10_000}
    optimizer = torch.optim.SGD(model.gpu_parameters(), **SGD)
    skip_inference_all_reduce()
    engine, *_ = deepspeed.initialize(model=model.gpu_modules(), optimizer=optimizer, mpu=model.mpu, config=settings)
    engine.train()
    with Recorder() as recorder:
        for batch in batches():
            oslo.forward_backward(engine, **batch)
            engine.step()
    model.save_pretrained(target)
    return set(recorder.counts)


def test_a_gpt_j_in_pickles_trains_at_2x2_fused_under_deepspeed_and_transformers_reloads_it(
    ranks, hub, client, tmp_path
):
    reference = models.plain(GPT_J).train()
    reference.config.save_pretrained(tmp_path / "source")
    masks = {f"transformer.h.{block}.attn.bias": torch.ones(1, 1, 32, 32).tril().bool() for block in range(4)}
    write_in_files(reference.state_dict() | masks, tmp_path / "source", 3, is_pickled=True)
    hub.publish("EleutherAI/gpt-j-6b", tmp_path / "source")
    kernels = ranks.run(4, client.call, train_under_deepspeed, "EleutherAI/gpt-j-6b", tmp_path / "out")
    assert all(any("norm" in name for name in names) == ARE_BUILT for names in kernels), kernels

    optimizer = torch.optim.SGD(reference.parameters(), **SGD)
    for batch in batches():
        optimizer.zero_grad()
        reference(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
    assert_same([weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))], weights(reference))
    assert tensors_in(tmp_path / "out").keys() == reference.state_dict().keys() | masks.keys()
