"""Records are tokenised once, and an entry of the cache that is stale, damaged or half written does no harm."""

import json
import multiprocessing.reduction
import os
import pickle
import signal
import stat

import pytest
import transformers
from filelock import FileLock

from oslo.training import DatasetForTraining
from oslo.training.data import chunks, token_cache, token_store
from oslo.training.data.token_cache import RecordFiles
from tests.support.chats import assistant, user
from tests.support.ranks import job

RECORDS = [{"id": index, "messages": [user(f"Twice {index}?"), assistant(str(2 * index))]} for index in range(60)]


@pytest.fixture
def tokenizer(chatty):
    return transformers.AutoTokenizer.from_pretrained(chatty)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OSLO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/records"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    return RecordFiles([str(tmp_path / "data.jsonl")])


@pytest.fixture
def writes(monkeypatch):
    """The entries that were written."""
    paths = []

    def write(path, *arguments):
        paths.append(path)
        token_store.write_store(path, *arguments)

    monkeypatch.setattr(token_cache, "write_store", write)
    return paths


@pytest.fixture
def small_chunks(monkeypatch):
    for module in (chunks, token_cache):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1000)


def items(dataset):
    return [{name: values.tolist() for name, values in item.items()} for item in dataset]


@pytest.mark.parametrize("source", ["files", "a generator"])
def test_a_second_run_maps_what_the_first_made_on_all_cores(tokenizer, cache, files, writes, request, source):
    in_memory = DatasetForTraining(RECORDS, tokenizer)
    request.getfixturevalue("small_chunks")
    first, second = (DatasetForTraining(files if source == "files" else iter(RECORDS), tokenizer) for _ in range(2))
    assert len(writes) == 1 and len(list(cache.glob("*.tokens"))) == 1 and not list(cache.glob("*.partial"))
    assert items(first) == items(second) == items(in_memory)
    assert (second.summary(), second.stop_tokens) == (in_memory.summary(), in_memory.stop_tokens)
    assert second.origin(59).endswith("data.jsonl, line 60" if source == "files" else "Record 59")


def test_a_workers_error_names_its_record_and_leaves_no_entry(tokenizer, cache, small_chunks):
    tokenizer.chat_template += "{{ raise_exception('no 41') if '41' in messages[0].content }}"
    with pytest.raises(ValueError, match="Record 41: the chat template refuses its messages: no 41"):
        DatasetForTraining(RECORDS, tokenizer)
    assert {path.suffix for path in cache.iterdir()} <= {".lock"}


@pytest.mark.parametrize("change", ["data", "template", "vocabulary", "limit", "ignore_fields", "version"])
def test_no_entry_is_stale(tokenizer, cache, files, writes, tmp_path, monkeypatch, change):
    DatasetForTraining(files, tokenizer)
    options = {"limit": {"max_seq_len": 150}, "ignore_fields": {"ignore_fields": ["id"]}}.get(change, {})
    if change == "data":  # with its size and its time as they were
        path = tmp_path / "data.jsonl"
        before = path.stat()
        path.write_text(path.read_text().replace("Twice", "Again"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "template":
        tokenizer.chat_template = tokenizer.chat_template.replace("helpful", "careful")
    elif change == "vocabulary":
        tokenizer.add_tokens(["Twice"])
    elif change == "version":
        monkeypatch.setattr(token_store, "VERSION", token_store.VERSION + 1)
    dataset = DatasetForTraining(files, tokenizer, **options)
    assert len(writes) == 2 and items(dataset) == items(DatasetForTraining(list(files), tokenizer, **options))


@pytest.mark.parametrize("damage", ["empty", "truncated", "one bit", "zeroed"])
def test_a_damaged_entry_is_made_again(tokenizer, cache, files, damage):
    expected = items(DatasetForTraining(files, tokenizer))
    (path,) = cache.glob("*.tokens")
    whole = path.read_bytes()
    flipped = whole[:900] + bytes([whole[900] ^ 1]) + whole[901:]
    path.write_bytes({"empty": b"", "truncated": whole[:-9], "one bit": flipped}.get(damage, bytes(len(whole))))
    assert items(DatasetForTraining(files, tokenizer)) == expected and path.read_bytes() == whole


def test_without_a_cache_that_can_be_written_the_tokens_stay_in_memory(tokenizer, cache, files):
    cache.parent.write_text("a file in the folder's place")
    with pytest.warns(UserWarning, match="not cached.*OSLO_CACHE"):
        assert items(DatasetForTraining(files, tokenizer)) == items(DatasetForTraining(RECORDS, tokenizer))


def killed_while_tokenising(files, folder, cache):
    os.environ["OSLO_CACHE"] = str(cache.parent)
    token_cache.tokenize_chunks = lambda *_: map(signal.raise_signal, [signal.SIGKILL])
    DatasetForTraining(files, transformers.AutoTokenizer.from_pretrained(folder), 100)


def test_what_a_killed_run_has_left_is_removed_but_not_a_living_ones(chatty, tokenizer, cache, files):
    DatasetForTraining(files, tokenizer)
    with job(1, killed_while_tokenising, files, chatty, cache) as (process,):
        process.join(120)
    assert len(list(cache.glob("*.partial"))) == 1
    with FileLock(cache / "living.lock"):
        (cache / "living.partial").touch()
        DatasetForTraining(files, tokenizer)
    assert list(cache.glob("*.partial")) == [cache / "living.partial"]


def test_no_other_user_can_read_the_cache(tokenizer, cache, files):
    usual = os.umask(0)
    try:
        DatasetForTraining(files, tokenizer)
    finally:
        os.umask(usual)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache.parent, cache, *cache.iterdir())} == {0o700, 0o600}


def read_on_a_rank(files, folder, cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OSLO_CACHE", str(cache.parent))
        written = []
        patch.setattr(token_cache, "write_store", lambda *given: written.append(token_store.write_store(*given)))
        return DatasetForTraining(files, transformers.AutoTokenizer.from_pretrained(folder)).fingerprint, len(written)


def test_one_rank_of_a_machine_tokenises_for_all(ranks, chatty, cache, files):
    fingerprints, written = zip(*ranks.run(4, read_on_a_rank, files, chatty, cache), strict=True)
    assert len({*fingerprints}) == 1 and sum(written) == 1


def test_another_process_is_sent_the_path_and_a_pickle_has_the_tokens(tokenizer, cache, files):
    dataset = DatasetForTraining(files, tokenizer)
    sent, kept = multiprocessing.reduction.ForkingPickler.dumps(dataset), pickle.dumps(dataset)
    (path,) = cache.glob("*.tokens")
    assert items(pickle.loads(sent)) == items(dataset) and len(kept) - len(sent) > 0.9 * path.stat().st_size
    path.unlink()
    assert items(pickle.loads(kept)) == items(dataset)


def test_the_fingerprint_is_of_exactly_what_the_items_hold():
    rows = [{"tokens": [1, 2, 3, 4]}, {"tokens": [5, 6]}, {"tokens": [7, 8, 9], "labels": [-100, 8, 9]}]
    whole = DatasetForTraining(rows)
    assert whole[1:].fingerprint == DatasetForTraining(rows[1:]).fingerprint
    cut = DatasetForTraining([{"input_ids": [1, 2, 3], "id": 1}, *rows[1:]])
    assert whole.within(3).fingerprint == DatasetForTraining(rows, None, 3).fingerprint == cut.fingerprint
    relabelled = DatasetForTraining([*rows[:2], {"tokens": [7, 8, 9]}])
    regrouped = DatasetForTraining([{"tokens": [1, 2]}, {"tokens": [3, 4, 5, 6]}, rows[2]])
    others = [whole, whole[::-1], whole[:2], cut, relabelled, regrouped]
    assert len({dataset.fingerprint for dataset in others}) == len(others)
