"""A save that is killed, or fills the disk, at any moment leaves a whole checkpoint, and other files alone."""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys
from contextlib import contextmanager
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import oslo
from oslo.checkpoint import tensor_file
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout
from tests.support.ranks import TIMEOUT, job

NAME = "GPT2LMHeadModel"
FORMS = {
    "split": {},
    "one file": {"save_with_merging": True},
    "many files": {"save_with_merging": True, "max_shard_size": "8KB"},
}
# Every weight of a save holds its number. The second has another vocabulary, so it needs its own config.
VOCABULARIES = {1: 11, 2: 13, 3: 11}
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link"}
_listeners = []


def model_number(number, layout=None):
    model = models.sharded(NAME, layout or Layout(1, 1), n_layer=2, n_embd=12, vocab_size=VOCABULARIES[number])
    for parameter in model.parameters():
        parameter.detach().fill_(number)
    return model


def save(number, folder, form, layout=None):
    model_number(number, layout).save_pretrained_with_parallel(folder, **FORMS[form])


def number_in(folder):
    model = oslo.GPT2LMHeadModel.from_pretrained_with_parallel(folder)
    (number,) = torch.cat([parameter.flatten() for parameter in model.parameters()]).unique().tolist()
    assert model.config.vocab_size == VOCABULARIES[number]
    assert (folder / "notes.txt").read_text() == "mine"
    return number


def first_save(folder, form):
    save(1, folder, form)
    (folder / "notes.txt").write_text("mine")


def _audit(event, args):
    if _listeners and _listeners[0] and (event in _CHANGES or (event == "open" and args[2] & os.O_CREAT)):
        listener, _listeners[0] = _listeners[0], None
        try:
            listener()
        finally:
            _listeners[0] = listener


@contextmanager
def before_each_change(listener, also_tensors=False):
    """Calls the listener before this process creates, moves or removes anything."""
    if not _listeners:
        _listeners.append(None)
        sys.addaudithook(_audit)
    to_bytes = tensor_file._bytes

    def announced(*args):
        _audit("os.mkdir", ())
        return to_bytes(*args)

    _listeners[0] = listener
    try:
        with mock.patch.object(tensor_file, "_bytes", announced if also_tensors else to_bytes):
            yield
    finally:
        _listeners[0] = None


def numbers_at_every_moment(root, old, new):
    """What a kill would leave before each change, and what the save after that kill leaves."""
    folder, copies, model = root / "model", [], model_number(2)
    first_save(folder, old)
    with before_each_change(lambda: copies.append(shutil.copytree(folder, root / str(len(copies))))):
        model.save_pretrained_with_parallel(folder, **FORMS[new])
    numbers, third = [number_in(copy) for copy in (*copies, folder)], model_number(3)
    first_save(root / "clean", old)
    for copy in copies:
        third.save_pretrained_with_parallel(copy, **FORMS[old])
        assert len(os.listdir(copy)) == len(os.listdir(root / "clean")), "something was left behind"
    assert number_in(copies[len(copies) // 2]) == 3
    return numbers


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(("old", "new"), list(itertools.product(FORMS, repeat=2)))
def test_at_every_moment_the_folder_holds_the_old_model_or_the_new(ranks, tmp_path, old, new):
    (numbers,) = ranks.run(1, numbers_at_every_moment, tmp_path, old, new)
    assert numbers == sorted(numbers) and set(numbers) == {1, 2} and len(numbers) > 10


def save_and_die(folder, victim, moment):
    model, moments = model_number(2, Layout(2, 1)), itertools.count()

    def die():
        if (dist.get_rank(), next(moments)) == (victim, moment):
            os.kill(os.getpid(), signal.SIGKILL)

    with before_each_change(die, also_tensors=True):
        model.save_pretrained_with_parallel(folder)
    return next(moments)


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)], ids=["3 points", "20 points"])
def test_a_save_that_is_killed_loses_nothing(ranks, tmp_path, stride):
    ranks.run(1, first_save, tmp_path / "old", "split")
    counts = ranks.run(2, save_and_die, shutil.copytree(tmp_path / "old", tmp_path / "whole"), None, None)
    # Rank 0 spends most of its moments on tensors, and its last ones on the switch.
    points = [(1, 0), (1, counts[1] - 1), *((0, n) for n in (0, 1, 3, 10, 20, *range(counts[0] - 13, counts[0])))]
    assert len(set(points)) == 20
    numbers = []
    for victim, moment in points[::stride]:
        folder = shutil.copytree(tmp_path / "old", tmp_path / f"{victim}-{moment}")
        with job(2, save_and_die, folder, victim, moment) as processes:
            wait([processes[victim].sentinel], TIMEOUT)
            assert processes[victim].exitcode == -signal.SIGKILL
        numbers += ranks.run(1, number_in, folder)
    assert numbers == sorted(numbers) and set(numbers) == {1, 2}


def save_to_a_small_disk(folder, form, victim):
    model, limits = model_number(2, Layout(2, 1)), resource.getrlimit(resource.RLIMIT_FSIZE)
    write = tensor_file._bytes

    def with_no_room(*args):
        if dist.get_rank() == victim:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        return write(*args)

    def lifting_the_limit(*args, gather=dist.all_gather_object, **kwargs):
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return gather(*args, **kwargs)

    with (
        mock.patch.object(tensor_file, "_bytes", with_no_room),
        mock.patch.object(dist, "all_gather_object", lifting_the_limit),
    ):
        return error_from(model.save_pretrained_with_parallel, folder, **FORMS[form])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("form", "victim"), [("split", 0), ("split", 1), ("one file", 0), ("many files", 0)])
def test_a_failed_write_raises_on_every_rank_and_changes_nothing(ranks, tmp_path, form, victim):
    ranks.run(1, first_save, tmp_path, form)
    before = contents(tmp_path)
    errors = ranks.run(2, save_to_a_small_disk, tmp_path, form, victim)
    assert all("File too large" in error and ".safetensors" in error for error in errors), errors
    assert contents(tmp_path) == before


def numbers_after_a_full_disk(root, form):
    first_save(root / "old", form)
    model, numbers = model_number(2), []
    for moment in itertools.count():
        folder, moments = shutil.copytree(root / "old", root / str(moment)), itertools.count()

        def refuse(moment=moment, moments=moments):
            if next(moments) >= moment:
                raise OSError(errno.ENOSPC, "No space left on device")

        with before_each_change(refuse):
            error = error_from(model.save_pretrained_with_parallel, folder, **FORMS[form])
        numbers.append(number_in(folder))
        if error == "no error":
            return numbers
        assert "No space left" in error


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("form", FORMS)
def test_a_disk_that_is_full_from_any_moment_on_leaves_a_whole_model(ranks, tmp_path, form):
    (numbers,) = ranks.run(1, numbers_after_a_full_disk, tmp_path, form)
    assert numbers == sorted(numbers) and set(numbers) == {1, 2}


def loads_in_transformers_at_every_moment(root):
    folder, copies, model = root / "model", [], model_number(3)
    first_save(folder, "many files")
    with before_each_change(lambda: copies.append(shutil.copytree(folder, root / str(len(copies))))):
        model.save_pretrained_with_parallel(folder, **FORMS["many files"])
    loaded = (transformers.GPT2LMHeadModel.from_pretrained(copy) for copy in copies)
    return {tuple(torch.cat([p.flatten() for p in model.parameters()]).unique().tolist()) for model in loaded}


def test_plain_transformers_never_finds_files_of_two_saves_under_one_index(ranks, tmp_path):
    assert ranks.run(1, loads_in_transformers_at_every_moment, tmp_path) == [{(1,), (3,)}]
