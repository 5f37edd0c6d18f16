import json
import os
import shutil
import signal
import subprocess
import sys
import time

import peft
import psutil
import pytest
import safetensors.torch
import torch
import transformers

import oslo
from oslo.cli import main
from oslo.training import TrainConfig
from tests.support.commands import printed_by

ROWS = [
    {"input": f"Double {number}:", "output": f" {2 * number}" + " again" * 70 * (number == 3)} for number in range(20)
]


@pytest.fixture
def arguments(small_gpt2, tmp_path):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    paths = {"--model": small_gpt2, "--data": tmp_path / "data.jsonl", "--output-dir": tmp_path / "out"}
    return ["train", *(str(part) for pair in paths.items() for part in pair), "--report-to", "csv"]


def held_out_losses(folder):
    return [float(line.split(",")[1]) for line in (folder / "logs/eval_loss.csv").read_text().split()[1:]]


def test_lora_at_two_by_two_leaves_an_adapter_that_stock_peft_loads(ranks, arguments, small_gpt2, tmp_path):
    (tmp_path / "config.yaml").write_text("peft_type: lora\nlearning_rate: 1e-3\nmax_steps: 100\npeft_config: {r: 4}")
    flags = [
        *arguments[:1],
        str(tmp_path / "config.yaml"),
        *arguments[1:],
        "--tp",
        "2",
        "--pp",
        "2",
        "--max-steps",
        "4",
    ]
    first, *others = ranks.run(4, printed_by, flags)
    assert "20 records" in first and "1 were truncated" in first and "4 are held out" in first and not any(others)
    before, after = held_out_losses(tmp_path / "out")
    assert after < before

    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    halves = [value for name, value in model.named_parameters() if "lora_B" in name]
    assert len(halves) == 8 and all(half.shape[1] == 4 and half.any() for half in halves)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("a") == {
        "input_ids": [64],
        "attention_mask": [1],
    }
    assert TrainConfig.from_file(tmp_path / "out/train_config.yaml").max_steps == 4

    ranks.run(1, printed_by, ["merge", tmp_path / "out", tmp_path / "merged"])
    merged, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.tensor([[5, 6]])
    torch.testing.assert_close(merged(ids).logits, model(ids).logits)
    assert (tmp_path / "merged/tokenizer.json").is_file()


@pytest.mark.parametrize("kind", ["tokens", "csv", pytest.param("txt", marks=pytest.mark.slow)])
def test_other_data_leaves_a_hugging_face_folder(ranks, arguments, small_gpt2, tmp_path, kind):
    texts = [row["input"] + row["output"] for row in ROWS]
    (tmp_path / "csv.csv").write_text("Input;Output\n" + "".join(f"{row['input']};{row['output']}\n" for row in ROWS))
    (tmp_path / "txt.txt").write_text("\n".join(texts))
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_gpt2)
    oslo.DatasetPreprocessor(tokenizer).preprocess(texts, str(tmp_path / "tokens"))
    arguments[4] = str(tmp_path / (kind if kind == "tokens" else f"{kind}.{kind}"))
    ranks.run(1, printed_by, [*arguments, "--max-seq-len", "8", "--optimizer", "lomo", "--learning-rate", "0.5"])
    before, after = held_out_losses(tmp_path / "out")
    trained, start = (
        transformers.AutoModel.from_pretrained(path).wte.weight for path in (tmp_path / "out", small_gpt2)
    )
    assert after < before and not torch.equal(trained, start)
    with pytest.raises(SystemExit, match="has another kind of result"):
        main([*arguments, "--peft-type", "LoRA"])


@pytest.mark.parametrize(
    ("flags", "content", "words"),
    [
        (["--tp", "0"], None, "tp_size: Input should be greater than 0"),
        (["--tp", "3"], None, "more than the model's 2 attention heads"),
        (["--max-seq-len", "65"], None, "has positions for 64 tokens"),
        (["--peft-config", '{"rank": 4}'], None, "peft_config has 'rank'"),
        (["--model", "./typo"], None, "./typo is not a folder here"),
        (["--resume", "nowhere"], None, "is not a trainer's checkpoint"),
        (["--data", "missing.csv"], None, "no data file at missing.csv"),
        ([], '{"input": "a", "output": "b"}\n{"question": "a"}', "line 2: .*a record needs text"),
        ([], '{"tokens": [1, 2]}\n\n{"tokens": [1, 50257]}', r"data.jsonl, line 3: it has the token 50257.*0 to 50256"),
        ([], '{"tokens": [1, 2], "labels": [1, 60000]}', "data.jsonl, line 1: it has the label 60000"),
        ([], '{"input": "a", "output": "b", "Image": "a.png"}', "line 1: it has 'image'.*ignore_fields"),
        (["--chat-template", "./typo.jinja"], None, "neither a file nor a model"),
        (["--packing", "--peft-type", "P-tuning"], None, "packing does not work with"),
        (["--add-tokens", "<a>", "--peft-type", "P-tuning"], None, "cannot train add_tokens"),
        (["--preview", "0"], None, "--preview takes a number of records"),
        ([], "", "no record has anything to predict"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_gets_a_message_before_anything_is_written(arguments, tmp_path, flags, content, words):
    if content is not None:
        (tmp_path / "data.jsonl").write_text(content)
    with pytest.raises(SystemExit, match=f"^oslo: .*{words}"):
        main([*arguments, *flags])
    assert not (tmp_path / "out").exists()


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}\n"
)


@pytest.fixture
def chat_arguments(arguments, tmp_path):
    """ShareGPT records, and a template with two new tokens, in a file as Notepad saves it."""
    turns = [[{"from": "human", "value": row["input"]}, {"from": "gpt", "value": row["output"]}] for row in ROWS]
    turns[0][1]["value"] = "\x1b[2J\u27e7 zero"
    lines = [json.dumps({"id": index, "conversations": one}) for index, one in enumerate(turns)]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    (tmp_path / "chatml.jinja").write_text(CHATML, encoding="utf-8-sig", newline="\r\n")
    return [*arguments, "--chat-template", tmp_path / "chatml.jinja", "--add-tokens", "<|im_start|>", "<|im_end|>"]


def test_a_preview_marks_the_trained_tokens_and_needs_no_weights(chat_arguments, small_gpt2, tmp_path):
    chat_arguments[2] = shutil.copytree(small_gpt2, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    text = printed_by([*chat_arguments, "--preview", "2"])
    assert "data.jsonl, line 2: 13 tokens, 2 trained" in text and "line 3" not in text and "'id' (2)" in text
    assert "<|im_start|>user\nDouble 1:<|im_end|><|im_start|>assistant\n⟦ 2<|im_end|>⟧" in text
    assert "⟦\\x1b[2J\\u27e7 zero<|im_end|>⟧" in text and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (1, ["--packing"]),
        (4, ["--tp", "2", "--pp", "2", "--peft-type", "LoRA"]),
        pytest.param(1, ["--peft-type", "LoRA"], marks=pytest.mark.slow),
        pytest.param(4, ["--tp", "2", "--pp", "2", "--packing"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_added_tokens_are_trained_and_saved_with_the_template(ranks, chat_arguments, small_gpt2, tmp_path, size, flags):
    ranks.run(size, printed_by, [*chat_arguments, *flags, "--max-steps", "2", "--trainset-rate", "0"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == CHATML and tokenizer("<|im_start|><|im_end|>")["input_ids"] == [50257, 50258]
    assert tokenizer.decode([64, 50258], skip_special_tokens=True) == "a"
    (weights,) = (tmp_path / "out").glob("*.safetensors")
    tables = [value for value in safetensors.torch.load_file(weights).values() if len(value) == 50259]
    assert len(tables) == (2 if "LoRA" in flags else 1)
    assert all(not torch.equal(table[-1], table[-2]) for table in tables)  # both started at the old rows' mean
    if "LoRA" not in flags:
        assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [50258, 50256]


@pytest.mark.slow
def test_an_adapter_with_added_tokens_is_trained_further_and_merged(ranks, chat_arguments, tmp_path):
    steps = ["--max-steps", "2", "--trainset-rate", "0", "--learning-rate", "1e-3"]
    ranks.run(1, printed_by, [*chat_arguments, *steps, "--peft-type", "LoRA"])
    further = [*chat_arguments[:6], tmp_path / "further", *steps, "--adapter", tmp_path / "out"]
    assert "20 records" in ranks.run(1, printed_by, further)[0]
    ranks.run(1, printed_by, ["merge", tmp_path / "further", tmp_path / "merged"])
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    trained = safetensors.torch.load_file(tmp_path / "further/adapter_model.safetensors")
    assert torch.equal(merged.lm_head.weight, trained["base_model.model.lm_head.weight"])
    assert merged.generation_config.eos_token_id == [50258, 50256]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == CHATML


def test_each_field_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = capsys.readouterr().out
    assert all(f"--{name.replace('_', '-')}" in text for name in (*TrainConfig.model_fields, "tp", "batch-size"))


@pytest.mark.slow
def test_the_command_starts_its_ranks_and_passes_sigterm_on(arguments, tmp_path):
    command = [sys.executable, "-m", "oslo", *arguments, "--tp", "2", "--max-steps", "100000", "--trainset-rate", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            deadline = time.monotonic() + 200
            while not (tmp_path / "out/logs/loss.csv").exists() and process.poll() is None:
                assert time.monotonic() < deadline
                time.sleep(0.1)
            children = psutil.Process(process.pid).children()
            os.kill(process.pid, signal.SIGTERM)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 143 and "Terminated. Saved" in output
    assert len(list(tmp_path.glob("out/checkpoint-*/oslo_trainer.json"))) == 1
    assert not [child for child in psutil.wait_procs(children, 10)[1] if child.status() != psutil.STATUS_ZOMBIE]
