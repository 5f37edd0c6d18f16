import itertools
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oslo.data.token_file import READING_MODES, TokenFile, TokenWriter, write_index
from tests.data.files import document, read, write
from tests.support.ranks import CONTEXT

SAMPLES = Path(__file__).parent / "samples"
DOCUMENTS = [[5, 60000, 7], [8], [9, 10, 11, 12]]
seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(vocabulary=st.sampled_from([65_499, 65_500, 2**31 - 1]), mode=st.sampled_from(READING_MODES), data=st.data())
def test_documents_come_back_as_they_were_written(vocabulary, mode, data):
    documents = data.draw(st.lists(st.lists(st.integers(0, vocabulary - 1), max_size=9), max_size=9))
    with tempfile.TemporaryDirectory() as folder:
        assert read(write(f"{folder}/a.b", documents, vocabulary), mode) == documents
        assert sorted(os.listdir(folder)) == ["a.b.bin", "a.b.idx"]
        assert os.path.getsize(f"{folder}/a.b.bin") == sum(map(len, documents)) * (2 if vocabulary < 65_500 else 4)


@pytest.mark.parametrize("name", ["oslo-v1", "megatron", "megatron-multimodal"])
def test_stored_samples_open(name):
    """megatron-core 0.16.1 wrote the last two. In the last, a document is several int32 sequences with modes."""
    assert read(SAMPLES / name) == DOCUMENTS


def test_we_write_megatrons_bytes_and_a_trailer(tmp_path):
    write(tmp_path / "ours", DOCUMENTS, 60001)
    assert (tmp_path / "ours.bin").read_bytes() == (SAMPLES / "megatron.bin").read_bytes()
    assert (tmp_path / "ours.idx").read_bytes()[:-16] == (SAMPLES / "megatron.idx").read_bytes()


@settings(seeded, max_examples=400)
@given(suffix=st.sampled_from([".idx", ".idx", ".bin"]), kind=st.sampled_from(["cut", "change", "add"]), data=st.data())
def test_a_damaged_file_is_named_and_never_misread(suffix, kind, data):
    with tempfile.TemporaryDirectory() as folder:
        prefix = write(f"{folder}/corpus", DOCUMENTS, 60001)
        content = bytearray((path := Path(prefix + suffix)).read_bytes())
        place, byte = data.draw(st.integers(0, len(content) - 1)), data.draw(st.integers(1, 255))
        if kind == "change":
            content[place] ^= byte
        path.write_bytes({"cut": content[:place], "change": content, "add": content + bytes([byte])}[kind])
        try:
            found = read(prefix)
        except OSError as error:
            assert "corpus" in str(error)
        else:
            assert (found, kind, suffix) == (DOCUMENTS, "cut", ".idx")  # down to what Megatron would have written


def test_the_tokens_of_another_pair_of_the_same_size_are_named(tmp_path):
    write(tmp_path / "one", [[1, 2], [3]])
    write(tmp_path / "other", [[4], [5, 6]])
    shutil.copy(tmp_path / "other.bin", tmp_path / "one.bin")
    with pytest.raises(OSError, match=r"one\.bin is not the pair of .*one\.idx"):
        TokenFile(tmp_path / "one")
    with pytest.raises(FileNotFoundError, match=r"none\.idx is missing"):
        TokenFile(tmp_path / "none")


@pytest.mark.parametrize("mode", ["mmap", "lazy"])
def test_byte_offsets_past_2_to_the_32_are_exact(tmp_path, mode):
    lengths = np.array([2**30, 2**30, 2**30, 3], np.int32)
    with (tmp_path / "big.bin").open("wb") as tokens:  # sparse
        tokens.seek(3 * 2**31)
        tokens.write(np.array([7, 8, 9], "<u2").tobytes())
    with (tmp_path / "big.idx").open("wb") as index:
        write_index(index, np.dtype("<u2"), lengths, tmp_path / "big.bin")
    assert np.fromfile(tmp_path / "big.idx", "<i8", 4, offset=34 + 16).tolist() == [0, 2**31, 2**32, 3 * 2**31]
    assert document(TokenFile(tmp_path / "big", mode), 3) == [7, 8, 9]


def test_at_every_moment_of_a_write_there_is_the_old_pair_or_the_new(tmp_path):
    old, new, copies = [[1, 2], [3]], [[4], [5, 6]], []
    folder, numbers = write(tmp_path / "data/corpus", old).parent, itertools.count()

    def after_a_copy(change):
        def changed(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / str(next(numbers))) / "corpus")
            return change(*args, **kwargs)

        return changed

    with mock.patch("os.replace", after_a_copy(os.replace)), mock.patch("os.unlink", after_a_copy(os.unlink)):
        write(folder / "corpus", new)
    found = list(map(read, copies))
    assert found == sorted(found) and found[0] == old and found[-1] == new and all(one in (old, new) for one in found)
    assert all(read(write(copy, [[7]])) == [[7]] and not list(copy.parent.glob("*.ready")) for copy in copies)


@pytest.mark.parametrize("mode", READING_MODES)
def test_an_open_file_outlives_its_replacement(tmp_path, mode):
    opened = TokenFile(write(tmp_path / "corpus", [[1, 2]]), mode)
    write(tmp_path / "corpus", [[3]])
    assert document(opened, 0) == [1, 2]


def killed_while_writing(prefix):
    with TokenWriter(prefix, 100):
        signal.raise_signal(signal.SIGKILL)


def test_the_next_write_removes_a_killed_ones_files_but_not_a_living_ones(tmp_path):
    prefix = tmp_path / "a[1].b"
    process = CONTEXT.Process(target=killed_while_writing, args=[prefix])
    process.start()
    process.join(120)
    assert list(tmp_path.glob("*.partial-*"))
    with TokenWriter(prefix, 100) as living:
        write(prefix, DOCUMENTS)
        living.add(np.array([1, 2]), np.array([2]))
    assert read(prefix) == [[1, 2]] and sorted(os.listdir(tmp_path)) == ["a[1].b.bin", "a[1].b.idx"]
