import copy
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import datasets
import pytest
import transformers

import oslo
from oslo.cli import main
from tests.data.files import read

TEXTS = ["Hello world", "One two three", " Blåbær 🫐\n"]
ROOT = Path(__file__).parents[2]


def expected(tokenizer, texts=TEXTS):
    return [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in texts]


def test_documents_of_2_and_3_tokens_are_stored_with_3_and_4(tokenizer, tmp_path):
    oslo.DatasetPreprocessor(tokenizer).preprocess(TEXTS[:2], tmp_path / "a")
    assert list(map(len, read(tmp_path / "a"))) == [3, 4]


@pytest.mark.parametrize("chunk_size", [1, 2, 100])
@pytest.mark.parametrize("source", [iter, lambda texts: datasets.Dataset.from_dict({"Text": texts})])
def test_strings_and_datasets_give_the_tokenizers_tokens(tokenizer, tmp_path, source, chunk_size):
    oslo.DatasetPreprocessor(tokenizer, chunk_size=chunk_size).preprocess(source(TEXTS), tmp_path / "a")
    assert read(tmp_path / "a") == expected(tokenizer)


def test_an_open_file_and_json_lines_without_their_suffix(tokenizer, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("\ufeffHello world\r\n\r\nOne two three\r\n", newline="")
    (tmp_path / "b.jsonl").write_text('{"body": 1.10}\n{"other": 1}\n{"body": 7}')
    preprocessor = oslo.DatasetPreprocessor(tokenizer)
    with (tmp_path / "a.txt").open(newline="") as file:
        preprocessor.preprocess(file, tmp_path / "a")
    assert read(tmp_path / "a") == expected(tokenizer, TEXTS[:2])
    assert "2 documents, 7 tokens; skipped: 1 blank" in capsys.readouterr().out
    assert list(preprocessor.open_jsonl(tmp_path / "b", "body")) == ["1.10", "", "7"]


def test_the_tokenizers_last_truncation_does_not_apply(tokenizer, tmp_path):
    used = copy.deepcopy(tokenizer)
    used("one two", truncation=True, max_length=1)
    oslo.DatasetPreprocessor(used, eod_token_id=70_000).preprocess(TEXTS, tmp_path / "a")
    assert read(tmp_path / "a") == [[*ids[:-1], 70_000] for ids in expected(tokenizer)]


def test_a_python_tokenizer_that_ends_its_texts_gets_no_second_end(tmp_path):
    tokenizer = transformers.ByT5Tokenizer()
    oslo.DatasetPreprocessor(tokenizer).preprocess(TEXTS, tmp_path / "a")
    assert read(tmp_path / "a") == tokenizer(TEXTS).input_ids


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ("a.txt", "not a str"),
        (["", " "], "no text under 'text'.*2 blank"),
        (["fine", {"text": ["a"]}], "row 2: 'text' must be text, but is a list"),
        (["fine", "\ud83d"], "row 2: 'text' has half of a surrogate pair"),
    ],
)
def test_bad_documents_are_named_and_leave_the_old_files(tokenizer, tmp_path, documents, message):
    preprocessor = oslo.DatasetPreprocessor(tokenizer, chunk_size=1)
    preprocessor.preprocess(TEXTS, tmp_path / "a")
    with pytest.raises((TypeError, ValueError), match=message):
        preprocessor.preprocess(documents, tmp_path / "a")
    assert read(tmp_path / "a") == expected(tokenizer) and sorted(os.listdir(tmp_path)) == ["a.bin", "a.idx"]


def test_two_keys_in_one_json_line_give_two_pairs(small_gpt2, tokenizer, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"q": "Why?", "a/b": "Because."}\n{"q": "How?"}\n')
    files = [str(tmp_path / "a.jsonl"), "--tokenizer", str(small_gpt2), "--output", str(tmp_path / "out/qa")]
    main(["preprocess", *files, "--key", "q", "--key", "a/b"])
    assert read(tmp_path / "out/qa_q") == expected(tokenizer, ["Why?", "How?"])
    assert read(tmp_path / "out/qa_a_b") == expected(tokenizer, ["Because."])
    assert "skipped: 1 without 'a/b'" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"a\.jsonl, line 1: no record has 'text'"):
        main(["preprocess", *files])


def run_example(*arguments):
    with mock.patch.object(sys, "argv", ["pretrain.py", *map(str, arguments)]), mock.patch("builtins.print") as printed:
        runpy.run_path(str(ROOT / "examples/pretrain.py"), run_name="__main__")
    return [float(call.args[0].split()[-1]) for call in printed.call_args_list]


def test_the_example_trains_on_a_preprocessed_text_file(ranks, small_gpt2, tmp_path):
    options = ["--format", "txt", "--documents", "paragraph", "--tokenizer", str(small_gpt2)]
    main(["preprocess", str(ROOT / "LICENSE"), *options, "--output", str(tmp_path / "text")])
    options = ["--model", small_gpt2, "--steps", 5, "--learning-rate", 0.01, "--output", tmp_path / "out"]
    losses, *_ = ranks.run(4, run_example, tmp_path / "text", *options)
    assert len(losses) == 5 and losses[-1] < losses[0] - 0.1 and (tmp_path / "out/model.safetensors").is_file()
