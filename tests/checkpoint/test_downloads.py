"""Loading by name: who downloads, what a failure says, and what the cache serves."""

import contextlib
import io
import os
import re
import socket
from dataclasses import replace
from unittest import mock

import huggingface_hub
import pytest
import transformers

import oslo
from tests.checkpoint.folders import assert_same_tensors, word_tokenizer
from tests.support import models
from tests.support.compare import assert_same, error_from, weights
from tests.support.hub import TOKEN
from tests.support.models import Layout

NAME, GATED = "downloads/llama", "downloads/gated"
LAYOUT = Layout(2, 1)


@pytest.fixture(scope="module")
def folder(running_hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    models.plain("LlamaForCausalLM").save_pretrained(folder, max_shard_size="60KB")
    assert (folder / "model-00002-of-00003.safetensors").is_file()
    word_tokenizer().save_pretrained(folder)
    running_hub.publish(NAME, folder)
    running_hub.publish(GATED, folder, is_gated=True)
    return folder


@pytest.fixture
def expected(folder):
    return weights(transformers.AutoModelForCausalLM.from_pretrained(folder))


def load(name=NAME, **options):
    return oslo.AutoModelForCausalLM.from_pretrained_with_parallel(name, **LAYOUT.arguments | options)


def loaded(*args, **options):
    return weights(load(*args, **options))


def bars_shown(**options):
    """The labels of the progress bars that a terminal would show."""
    huggingface_hub.utils.enable_progress_bars()
    with mock.patch.dict(os.environ, TQDM_POSITION="-1"), contextlib.redirect_stderr(io.StringIO()) as screen:
        load(**options)
    return {label.split()[0][:10] for label in re.findall(r"([A-Za-z][^\r\n:]*):[^\r\n:]*\|", screen.getvalue())}


@pytest.mark.parametrize("options", [{}, {"force_download": True}], ids=["at first", "by force"])
def test_the_ranks_of_a_machine_download_each_file_once_with_one_bar(ranks, hub, client, folder, options):
    if options:
        ranks.run(2, client.call, loaded)
        hub.reset()
    first, second = ranks.run(2, client.call, bars_shown, **options)
    assert len(first) == 1 and not second
    needed = {path.name for path in folder.iterdir() if path.name.startswith(("model", "config", "generation"))}
    assert +hub.downloads == {(NAME, name): 1 for name in needed}


def loaded_on_a_machine_of_its_own(clients, **options):
    rank = int(os.environ["RANK"])
    with mock.patch.object(socket, "gethostname", return_value=f"machine-{rank}"):
        return clients[rank].call(loaded, **options)


def test_a_slow_download_times_out_neither_its_machine_nor_another(ranks, hub, client, tmp_path, expected):
    ranks.run(2, client.call, loaded, timeout=3)
    hub.seconds_per_file = 4
    cold = replace(client, home=tmp_path / "cold")
    assert_same(ranks.run(2, loaded_on_a_machine_of_its_own, [client, cold], timeout=3), expected, tolerance=0)


def test_machines_that_have_different_commits_are_refused(ranks, hub, client, folder, tmp_path):
    old = hub.publish("downloads/moving", folder)
    ranks.run(2, client.call, loaded, "downloads/moving")
    models.plain("LlamaForCausalLM").half().save_pretrained(tmp_path / "new")
    new = hub.publish("downloads/moving", tmp_path / "new")
    clients = [replace(client, is_offline=True), replace(client, home=tmp_path / "other")]
    errors = ranks.run(2, error_from, loaded_on_a_machine_of_its_own, clients, name="downloads/moving")
    assert all(old in error and new in error and "revision" in error for error in errors), errors


@pytest.mark.parametrize(
    "path",
    [
        "adapter_config.json",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "model.safetensors.index.json",
        "model-00002-of-00003.safetensors",
    ],
)
def test_a_failed_download_is_not_taken_for_a_missing_file(ranks, hub, client, expected, path):
    hub.failing[path] = 503
    errors = ranks.run(2, client.call, error_from, load)
    assert all(error.startswith("OSError") and "503" in error and path in error for error in errors), errors
    hub.reset()
    assert_same(ranks.run(2, client.call, loaded), expected, tolerance=0)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("downloads/mistyped", {}, "Invalid username or password"),
        ("downloads/mistyped", {"token": TOKEN}, "Repository Not Found"),
        ("./no/such/folder", {}, "is not a folder here"),
        (NAME, {"revision": "v9"}, "Revision Not Found"),
        (NAME, {"variant": "fp8"}, "has no weights: none of model.fp8.safetensors"),
        (NAME, {"local_files_only": True}, "outgoing traffic has been disabled"),
        (GATED, {}, "gated repo"),
        (GATED, {"token": "hf_another"}, "gated repo"),
    ],
    ids=["name", "name with a token", "folder", "revision", "variant", "not cached", "no token", "wrong token"],
)
def test_every_rank_is_told_why_a_name_does_not_load(ranks, client, folder, name, options, words):
    errors = ranks.run(2, client.call, error_from, load, name, **options)
    assert all(error.startswith("OSError") and words in error for error in errors), errors


def save(target, *args, **options):
    load(*args, **options).save_pretrained(target)


def test_a_gated_repository_is_loaded_and_saved_with_its_token(ranks, client, folder, tmp_path):
    ranks.run(2, client.call, save, tmp_path / "out", GATED, token=TOKEN)
    assert_same_tensors(tmp_path / "out", folder)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()


def test_a_mirror_that_sends_no_error_codes_serves_too(ranks, hub, client, expected):
    hub.is_mirror = True
    for machine in (client, replace(client, is_offline=True)):
        assert_same(ranks.run(2, machine.call, loaded), expected, tolerance=0)


def test_what_transformers_has_cached_loads_while_the_hub_is_out_of_reach(ranks, client, expected):
    client.call(transformers.AutoModelForCausalLM.from_pretrained, NAME)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cut_off = replace(client, endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert_same(ranks.run(2, cut_off.call, loaded), expected, tolerance=0)


def test_offline_a_file_that_was_never_downloaded_is_not_taken_for_missing(ranks, client, folder):
    client.call(huggingface_hub.snapshot_download, NAME, ignore_patterns="generation_config.json")
    errors = ranks.run(2, replace(client, is_offline=True).call, error_from, load)
    assert all("generation_config.json" in error for error in errors), errors
