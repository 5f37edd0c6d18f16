import json
import os
import signal
import subprocess
import sys
import time

import peft
import psutil
import pytest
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


@pytest.mark.parametrize("kind", ["tokens", "csv", "txt"])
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


def test_each_field_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = capsys.readouterr().out
    assert all(f"--{name.replace('_', '-')}" in text for name in (*TrainConfig.model_fields, "tp", "batch-size"))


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
