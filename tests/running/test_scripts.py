"""TRL's own scripts and a Trainer script, unchanged, end with the weights that they end with under `python`."""

import json
from pathlib import Path

import pytest

from tests.integrations.runs import assert_close, weights_in
from tests.running import runs

# The ranks, the replicas, the layout, the script's own further arguments, and what its summary says.
WAYS = {
    "2x2": (4, 1, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, {}, "2 x 2 x 1"),
    "fsdp": (2, 2, {"fsdp": True}, {}, "1 x 1 x 2, FSDP2"),
    "zero2": (2, 2, {}, {"deepspeed": json.dumps(runs.ZERO_2)}, "ZeRO 2"),
}
_QUICK = {("tune", "llama", "zero2"), ("reward", "llama", "fsdp")}
CASES = [
    pytest.param(*case, marks=() if case in _QUICK else pytest.mark.slow)
    for way in WAYS
    for model in ("llama", "qwen3_5_moe")
    for script in runs.SCRIPTS
    # transformers has a sequence classifier for Qwen3.5, but none for its mixture.
    for case in [(script, "qwen3_5" if (script, model) == ("reward", "qwen3_5_moe") else model, way)]
]


@pytest.mark.parametrize(("script", "model", "way"), CASES)
def test_a_script_ends_with_the_stock_weights(ranks, tmp_path, script, model, way):
    size, replicas, layout, more, described = WAYS[way]
    expected = runs.reference(script, model)
    program = runs.program(script, model, tmp_path / "tuned", replicas, **more)

    first, *others = ranks.run(size, runs.on_rank, program, layout, tmp_path / "cache")

    tuned = weights_in(tmp_path / "tuned")
    assert_close(tuned, weights_in(expected), check_dtype=False)  # a frozen weight is saved as its source has it
    start = weights_in(Path(runs.source(model)))
    moved = [(tuned[name] - value).abs().max() for name, value in start.items() if "proj" in name]
    assert max(moved) > 5e-4
    assert first.count(described) == 1 and "fused whole" in first and not any("Layout:" in text for text in others)
    if script == "tune":
        assert (tmp_path / "tuned/answer.json").read_text() == (expected / "answer.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "model", "way"), [("sft", "qwen3_5_moe", "zero2"), ("dpo", "llama", "fsdp"), ("reward", "llama", "2x2")]
)
def test_an_adapter_starts_and_ends_as_the_stock_one(ranks, tmp_path, script, model, way):
    size, replicas, layout, more, _ = WAYS[way]
    lora = {"use_peft": True, "lora_r": 2, "lora_dropout": 0.0, "lora_target_modules": "all-linear"}
    lora["lora_task_type"] = "SEQ_CLS" if script == "reward" else "CAUSAL_LM"
    program = runs.program(script, model, tmp_path / "tuned", replicas, **lora, **more)
    ranks.run(size, runs.on_rank, program, layout, tmp_path / "cache")
    assert_close(weights_in(tmp_path / "tuned"), weights_in(runs.reference(script, model, **lora)))


@pytest.mark.slow
def test_with_expert_ranks_a_zero_config_runs_in_fsdp(ranks, tmp_path):
    program = runs.program("sft", "qwen3_5_moe", tmp_path / "tuned", 2, deepspeed=json.dumps(runs.ZERO_2))
    first, _ = ranks.run(2, runs.on_rank, program, {"expert_parallel_size": 2}, tmp_path / "cache")
    assert "2 expert ranks, FSDP2" in first
    assert_close(weights_in(tmp_path / "tuned"), weights_in(runs.reference("sft", "qwen3_5_moe")))
