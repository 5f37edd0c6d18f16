"""`oslo plan --mode sft`, `dpo`, `grpo` and `distill`."""

import importlib
import shlex

import pytest
import transformers

from oslo.cli import make_parser
from oslo.cli.arguments import given_fields
from oslo.planning import search
from oslo.planning.job import Choice, Workload
from oslo.training import TrainConfig
from tests.planning.test_plan import outcome, planned
from tests.support.ranks import in_new_process

_SIZES = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1000}
LENGTH, CACHE_OF_ROW = 512, 512 * 4 * 2 * 2 * 32 * 2  # tokens x blocks x (keys, values) x heads x width x bytes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan")
    for name, width in (("student", 256), ("it's a teacher", 1024)):
        transformers.LlamaConfig(**_SIZES, hidden_size=width, intermediate_size=2 * width).save_pretrained(path / name)
    transformers.GPT2Config().save_pretrained(path / "gpt2")
    return path


def parsed(commands):
    """What `oslo run` and TRL's script make of each command."""
    found = []
    for command in commands:
        arguments = make_parser().parse_args(shlex.split(command)[1:])
        module, *words = arguments.program
        parser = importlib.import_module(module).make_parser()
        _, args, model_args, _ = parser.parse_args_into_dataclasses([*words, "--use_cpu"])
        config = TrainConfig.from_values(given_fields(arguments, TrainConfig))
        records = args.per_device_train_batch_size * args.gradient_accumulation_steps * config.dp_size
        zero = args.deepspeed["zero_optimization"]["stage"] if args.deepspeed else None
        settings = config.tp_size, config.pp_size, bool(args.fsdp), zero, args.activation_checkpointing
        found.append((records, settings, model_args.use_peft, getattr(args, "teacher_model_init_kwargs", None)))
    return found


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("mode", ["sft", "dpo", "grpo", "distill"])
def test_every_layout_has_a_command_that_oslo_run_and_trls_script_take(folder, mode):
    flags = {
        "sft": [],
        "dpo": [],
        "grpo": ["--num-generations", 2, "--beta", 0.1, "--quantization", "nf4"],
        "distill": ["--teacher", folder / "it's a teacher", "--teacher-quantization", "nf4", "--lora"],
    }[mode]
    plan, error = planned(folder / "student", 2, "1GB", "--mode", mode, "--batch-size", 8, "--seq-len", LENGTH, *flags)
    layouts = plan["layouts"]
    assert error is None and len(layouts) > 3 and plan["batch_size"] == 8
    for one, found in zip(layouts, in_new_process(parsed, [one["command"] for one in layouts]), strict=True):
        settings = tuple(one[name] for name in ("tensor", "pipeline", "fsdp", "zero", "checkpointing"))
        assert found[:3] == (8, settings, mode in ("grpo", "distill"))
        assert mode != "distill" or found[3]["quantization_config"]["bnb_4bit_quant_type"] == "nf4"


def memories(folder):
    student, teacher = (search.outline(str(folder / name), "bf16") for name in ("student", "it's a teacher"))
    found = {"elements": [sum(one.numel() for one in model.parameters()) for model in (student, teacher)]}

    def add(name, planner, choice, mode, rows, **options):
        job = Workload("", choice.pipeline * choice.data, 10**12, LENGTH, mode, rows, **options)
        found[name] = search.estimate(planner.profiler, job, choice).memory

    with search.Planner.of(student, "full") as planner:
        add("dpo", planner, Choice(1, 1, 1, micro_batch=2), "dpo", 1)
        add("dpo, FSDP2", planner, Choice(1, 1, 2, micro_batch=2, fsdp=True), "dpo", 2)
        add("dpo, ZeRO", planner, Choice(1, 1, 2, 1, 2), "dpo", 2)
        for pairs in (4, 8):
            add(f"{pairs} pairs in stages", planner, Choice(1, 2, 1), "dpo", pairs)
        for rows in (2, 4, 192, 256, 512):
            add(f"grpo of {rows}", planner, Choice(1, 1, 1), "grpo", rows, completion_len=256)
        add("grpo, KL", planner, Choice(1, 1, 1), "grpo", 2, completion_len=256, beta=0.1)
    with search.Planner.of(student, "full", teacher=teacher) as planner:
        add("distill", planner, Choice(1, 1, 1), "distill", 2, completion_len=256)
    return found


@pytest.mark.slow
def test_other_models_pairs_and_rollouts_count_as_they_are_held(folder):
    found = in_new_process(memories, folder)
    student, teacher = found["elements"]
    weights = {name: found[name].weights for name in ("dpo", "dpo, FSDP2", "dpo, ZeRO", "grpo of 2", "grpo, KL")}
    assert list(weights.values()) == [size * student for size in (8, 4, 4, 4, 8)]
    assert found["distill"].weights == 4 * student + 2 * teacher
    assert found["8 pairs in stages"].activations > 1.6 * found["4 pairs in stages"].activations
    # A small cache is freed before the backward pass needs more. A large one is the peak, beside the 16-bit copies.
    assert found["grpo of 4"] == found["grpo of 2"]
    growth = found["grpo of 256"].total - found["grpo of 192"].total
    assert growth == pytest.approx(64 * CACHE_OF_ROW, rel=0.01) and found["grpo of 512"] == found["grpo of 256"]
    assert found["grpo of 256"].total > (12 + 2) * student + 256 * CACHE_OF_ROW


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--mode", "distill"], "needs --teacher"),
        (["--mode", "distill", "--teacher", "gpt2"], "one vocabulary"),
        (["--mode", "dpo", "--teacher", "gpt2"], "--teacher is for --mode distill"),
        (["--mode", "dpo", "--packing"], "--packing is for"),
        (["--mode", "grpo", "--batch-size", 12], "divide the 12 rows"),
        (["--mode", "grpo", "--seq-len", 64, "--completion-len", 64], "room for a prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_message(folder, monkeypatch, flags, words):
    monkeypatch.chdir(folder)
    assert words in outcome(["student", "--gpus", 1, "--gpu-memory", "8GB", *flags])[1]


def test_packing_reaches_the_sft_script(folder):
    first = planned(folder / "student", 1, "80GB", "--mode", "sft", "--seq-len", LENGTH, "--packing")[0]["layouts"][0]
    assert " --packing true" in first["command"]
