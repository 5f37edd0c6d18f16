"""`oslo run` itself: to a script it is `python`, with the drop-ins in the stock trainers' place."""

import json
import os
import signal
import subprocess
import sys
import warnings
import zipapp
from contextlib import chdir, contextmanager

import psutil
import pytest
import torch.distributed as dist
import transformers
import trl

import oslo.trl
from oslo.cli import main, make_parser
from oslo.distributed.once import is_first_to_say
from oslo.running.program import Program
from tests.integrations.runs import assert_close, weights_in
from tests.running import runs
from tests.support.compare import error_from

slow = pytest.mark.slow
OSLO = [sys.executable, "-m", "oslo", "run"]
ITSELF = """
import json, sys
main = sys.modules["__main__"]
print(json.dumps([__name__, __file__, __package__, sys.argv, sys.path[0], vars(main) is globals(), sorted(globals())]))
"""


@pytest.mark.parametrize("words", [["tools/__main__.py"], ["tools"], ["tools.pyz"], ["-m", "tools"]], ids=" ".join)
def test_a_program_sees_what_python_shows_it(tmp_path, words):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__main__.py").write_text(ITSELF)
    zipapp.create_archive(tmp_path / "tools", tmp_path / "tools.pyz")
    (tmp_path / "tools/__init__.py").touch()
    own = ["--tp", "3", "--", "-m", "-h"]
    arguments = make_parser().parse_args(["run", "--tp", "2", *words, *own])
    program = Program(arguments.program[0], arguments.program[1:], arguments.is_module)
    as_oslo = f"from oslo.running.program import Program; {program!r}.run()"
    outputs = [
        subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, check=True).stdout
        for command in ([*words, *own], ["-c", as_oslo])
    ]
    expected, result = (json.loads(output.replace(b"/./", b"/")) for output in outputs)
    assert result == expected and arguments.tp_size == "2"


@pytest.mark.parametrize(
    ("words", "launched", "message"),
    [
        ([], None, "Give a script"),
        (["absent.py"], None, "There is no file absent.py"),
        (["-m", "absent.module"], None, "There is no module absent.module"),
        (["--tp", "2", "--nproc", "3", "a.py"], None, "takes 2 ranks, which do not divide 3"),
        (["--tp", "2", "--dp", "3", "--nproc", "4", "a.py"], None, "--dp is 3"),
        (["--ep", "2", "--nproc", "3", "a.py"], None, "must divide the number of replicas"),
        (["--fsdp-cpu-offload", "a.py"], None, "is an option of FSDP2"),
        (["--tp", "0", "a.py"], None, "greater than 0"),
        (["--nproc", "2", "a.py"], "4", "the launcher has started 4"),
    ],
)
def test_a_mistake_is_found_before_any_rank_starts(tmp_path, monkeypatch, words, launched, message):
    (tmp_path / "a.py").touch()
    monkeypatch.setenv("WORLD_SIZE", launched) if launched else monkeypatch.delenv("WORLD_SIZE", raising=False)
    with chdir(tmp_path), pytest.raises(SystemExit, match=message):
        main(["run", *words])


IMPORTS = """
import random, transformers, trl, trl.trainer.grpo_trainer
from transformers.trainer import Trainer
from transformers import Seq2SeqTrainer, AutoModelForCausalLM, TrainingArguments
from trl.trainer import DPOTrainer
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.sft_trainer import SFTTrainer

replaced = [Trainer, transformers.Trainer, Seq2SeqTrainer, DPOTrainer, GRPOConfig, trl.GRPOConfig, SFTTrainer]
replaced += [trl.KTOTrainer, trl.trainer.grpo_trainer.GRPOTrainer]
print({cls.__module__.partition(".")[0] for cls in replaced}, AutoModelForCausalLM.__module__, random.random())
print(TrainingArguments("out", deepspeed={"zero_optimization": {"stage": 3}}).world_size)
print(transformers.integrations.is_deepspeed_zero3_enabled())
"""


def run_text(text, folder):
    path = folder / f"script{dist.get_rank()}.py"
    path.write_text(text)
    with chdir(folder), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        printed = runs.on_rank(Program(str(path)), {}, folder / "cache")
    assert trl.SFTTrainer is not oslo.trl.SFTTrainer and transformers.Trainer is not oslo.Trainer
    return printed


def test_every_import_gives_the_drop_in_and_nothing_else_changes(ranks, tmp_path):
    first, second = ranks.run(2, run_text, IMPORTS, tmp_path)
    assert first == second  # the random number too
    assert first.startswith("{'oslo'} transformers.") and first.endswith("\n2\nFalse\n")


WITHOUT_DROP_IN = """
from tests.integrations.trl.runs import dataset, tokenizer
from tests.support.models import plain
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

args = ORPOConfig("out", bf16=False, max_length=16, remove_unused_columns=False)
ORPOTrainer(plain("LlamaForCausalLM"), args, train_dataset=dataset("DPO", range(4)), processing_class=tokenizer())
"""


@slow
def test_a_trainer_without_a_drop_in_is_refused(ranks, tmp_path):
    for error in ranks.run(2, error_from, run_text, WITHOUT_DROP_IN, tmp_path):
        assert "oslo run has no drop-in for trl.experimental.orpo.orpo_trainer.ORPOTrainer" in error


AFTERWARDS = """
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline
from trl import SFTConfig, SFTTrainer
from tests.integrations.trl.runs import OPTIONS, dataset

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), LoraConfig(task_type="CAUSAL_LM"))
args = SFTConfig("out", **OPTIONS | {"max_steps": 2, "learning_rate": 0.05})
SFTTrainer(model, args, train_dataset=dataset("SFT", range(8))).train()
merged = model.merge_and_unload().eval()
merged.save_pretrained("merged")
print(pipeline("text-generation", merged, tokenizer=tokenizer)("w7 w8", max_new_tokens=5, do_sample=False))
"""


@slow
@pytest.mark.parametrize("flag", ["--tp", "--pp"])
def test_a_script_goes_on_with_its_own_model(ranks, tmp_path, flag):
    (tmp_path / "stock").mkdir()
    (tmp_path / "a.py").write_text(AFTERWARDS.replace("NAME", repr(runs.source("llama"))))
    with chdir(tmp_path / "stock"), runs.as_a_process(trl, tmp_path / "cache") as expected:
        Program("../a.py").run()
    for printed in ranks.run(2, runs.command_on_rank, ["run", flag, "2", "a.py"], tmp_path):
        assert printed.splitlines()[-1] == expected.getvalue().splitlines()[-1]
    assert_close(weights_in(tmp_path / "merged"), weights_in(tmp_path / "stock/merged"), check_dtype=False)


def test_a_script_for_gpus_keeps_trls_default_precision_on_cpu_ranks(ranks, tmp_path):
    (tmp_path / "a.py").write_text("import trl; args = trl.SFTConfig('out'); print(args.bf16, args.device.type)")
    assert ranks.run(2, runs.command_on_rank, ["run", "--tp", "2", "a.py"], tmp_path) == ["True cpu\n"] * 2


def who_speaks(message):
    own = is_first_to_say(f"{message} of rank {dist.get_rank()}")
    return own, is_first_to_say(message), is_first_to_say(message)


def test_one_rank_owns_each_message(ranks, tmp_path):
    assert sorted(ranks.run(2, who_speaks, str(tmp_path))) == [(True, False, False), (True, True, True)]


@contextmanager
def started(command, folder):
    environment = os.environ | {"HF_HOME": str(folder / "huggingface"), "HF_HUB_OFFLINE": "1"}
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@slow
def test_trls_script_runs_with_one_summary_and_without_a_word_from_deepspeed(tmp_path):
    program = runs.program("dpo", "llama", tmp_path / "tuned", gradient_checkpointing=True, save_strategy="epoch")
    with started([*OSLO, "--tp", "2", "-m", program.target, *program.arguments], tmp_path) as process:
        output, errors = process.communicate(timeout=400)
    assert process.returncode == 0, errors
    assert_close(weights_in(tmp_path / "tuned"), weights_in(runs.reference("dpo", "llama")))
    assert output.count("Layout: tensor x pipeline x data = 2 x 1 x 1") == 1
    assert errors.count("`gradient_checkpointing` is deprecated") == 1
    assert "accelerator" not in (output + errors).lower() and "deepspeed" not in (output + errors).lower()


@slow
def test_under_a_launcher_it_starts_no_ranks(tmp_path):
    program = runs.program("tune", "llama", tmp_path / "tuned", 2, deepspeed=json.dumps(runs.ZERO_2))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", *OSLO[1:], "--no-fuse", program.target, *program.arguments]
    with started(command, tmp_path) as process:
        output, errors = process.communicate(timeout=400)
    assert process.returncode == 0, errors
    assert_close(weights_in(tmp_path / "tuned"), weights_in(runs.reference("tune", "llama")), check_dtype=False)
    assert output.count("1 x 1 x 2, ZeRO 2") == 1 and "Kernels: not fused" in output


@slow
def test_one_rank_needs_no_other_process(tmp_path):
    (tmp_path / "zero.json").write_text(json.dumps(runs.ZERO_2))
    program = runs.program("sft", "llama", tmp_path / "tuned", deepspeed="zero.json")
    with started([*OSLO, "-m", program.target, *program.arguments], tmp_path) as process:
        output, errors = process.communicate(timeout=400)
    assert process.returncode == 0 and "1 x 1 x 1, ZeRO 2" in output, errors
    assert_close(weights_in(tmp_path / "tuned"), weights_in(runs.reference("sft", "llama")))


FAILING = """import torch.distributed as dist
if dist.get_rank() == 1:
    raise ValueError("of the script")
dist.barrier()
"""
STOPPING = """import atexit, os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"USR1\\n"))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
atexit.register(os.write, 1, b"ended\\n")
os.write(1, b"ready\\n")
time.sleep(300)
"""


@slow
def test_a_failure_shows_the_scripts_own_traceback_once(tmp_path):
    (tmp_path / "a.py").write_text(FAILING)
    with started([*OSLO, "--nproc", "2", "a.py"], tmp_path) as process:
        _, errors = process.communicate(timeout=400)
    assert process.returncode == 1
    assert errors.splitlines() == [
        "Starting 2 ranks...",
        "Running a.py...",
        "Traceback (most recent call last):",
        f'  File "{tmp_path / "a.py"}", line 3, in <module>',
        '    raise ValueError("of the script")',
        "ValueError: of the script",
    ]


@slow
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 7), (signal.SIGINT, -signal.SIGINT), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_signals_reach_every_rank_and_the_status_is_the_scripts(tmp_path, number, status):
    (tmp_path / "a.py").write_text(STOPPING)
    with started([*OSLO, "--nproc", "2", "a.py"], tmp_path) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        ranks = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGUSR1)
        assert [process.stdout.readline() for _ in range(2)] == ["USR1\n"] * 2
        process.send_signal(number)
        output, errors = process.communicate(timeout=60)  # which ends once no rank has the pipes
    assert process.returncode == status and len(ranks) == 2
    assert output == ("" if number == signal.SIGKILL else "ended\n" * 2)
    assert errors.count("KeyboardInterrupt") == (number == signal.SIGINT)
