"""The benchmarks run and report. Nothing here judges a time."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from oslo.kernels import native
from tests.support import models

pytestmark = pytest.mark.slow


def rows_from(script, folder, *arguments):
    path = Path(__file__).parents[1] / "benchmarks" / script
    command = [
        sys.executable,
        path,
        "--fork",
        "--rounds",
        "1",
        "--dtype",
        "fp32",
        "--json",
        folder / "figures.json",
        *arguments,
    ]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=400).stdout
    rows = json.loads((folder / "figures.json").read_text())["rows"]
    assert all(name in printed for name in rows)
    return rows


def test_train_step_reports_both_sides_and_more_tokens(small_gpt2, tmp_path):
    rows = rows_from("train_step.py", tmp_path, "--model", small_gpt2, "--length", "16", "--sides", "eager", "oslo")
    assert rows["oslo"]["loss"] == pytest.approx(rows["eager"]["loss"], rel=0.01)
    assert rows["oslo, 10x the tokens"]["floor"] == pytest.approx(10 * rows["oslo"]["floor"])


def test_decoding_makes_as_many_tokens_on_all_sides(small_gpt2, tmp_path):
    sides = ["eager", "oslo", "oslo-int8", "oslo-parallel", "oslo-2-ranks", "memory"]
    rows = rows_from("decode.py", tmp_path, "--model", small_gpt2, "--new-tokens", "5", "--sides", *sides)
    assert [row["tokens"] for row in rows.values()] == [5] * len(sides)


def test_families_decode_against_the_first(tmp_path):
    rows = rows_from("decode_families.py", tmp_path, "--families", "llama", "qwen3.5", "--new-tokens", "2")
    assert rows["llama"]["share"] == 1 and rows["llama"]["MB a token"] == pytest.approx(4 * 125.8, rel=0.01)


def test_sampling_is_set_against_greedy_decoding_by_both_methods(small_gpt2, tmp_path):
    rows = rows_from("sampling.py", tmp_path, "--model", small_gpt2, "--rows", "3", "--new-tokens", "5")
    assert len(rows) == 4 and rows["generate_batch, 3 rows, greedy"]["speed"] == 1


def test_int8_weights_change_the_perplexity_a_little(tmp_path):
    exact, int8 = rows_from("perplexity.py", tmp_path, "--batch-size", "2", "--length", "16").values()
    assert exact["KL divergence"] == 0 < int8["KL divergence"] < 0.05
    assert int8["perplexity"] == pytest.approx(exact["perplexity"], rel=0.1)


@pytest.mark.parametrize(
    ("script", "peer"),
    [("tensor_parallel.py", "transformers"), ("pipeline_parallel.py", "torch"), ("data_parallel.py", "fully_shard")],
)
def test_a_parallel_peer_trains_the_same_model(tmp_path, script, peer):
    models.plain("LlamaForCausalLM", num_key_value_heads=2, intermediate_size=40, vocab_size=100).save_pretrained(
        tmp_path
    )
    rows = rows_from(script, tmp_path, "--model", tmp_path, "--length", "16", "--sides", peer, "oslo-fused")
    assert rows["oslo-fused"]["loss"] == pytest.approx(rows[peer]["loss"], rel=1e-5)


def test_ulysses_trains_the_same_model_as_context_ranks(tmp_path):
    models.plain("LlamaForCausalLM", num_key_value_heads=2).save_pretrained(tmp_path)
    rows = rows_from("context_parallel.py", tmp_path, "--model", tmp_path, "--length", "16")
    assert rows["oslo-fused"]["loss"] == pytest.approx(rows["ulysses"]["loss"], rel=1e-5)


def test_both_sides_expert_ranks_hold_half_the_experts_and_train_the_same_model(tmp_path):
    models.plain("Qwen3MoeForCausalLM", num_experts=4).save_pretrained(tmp_path)
    rows = rows_from("expert_parallel.py", tmp_path, "--model", tmp_path, "--length", "16")
    assert rows["oslo-fused"]["loss"] == pytest.approx(rows["transformers"]["loss"], rel=1e-5)
    assert {row["M expert weights"] for row in rows.values()} == {4 * 2 * 3 * 36 * 12 / 1e6}


def test_a_context_rank_takes_its_share_of_a_steps_memory(tmp_path):
    rows = rows_from("context_memory.py", tmp_path, "--lengths", "6144")
    assert rows["2 ranks, 6144 tokens"]["share"] < 0.58 and rows["4 ranks, 6144 tokens"]["share"] < 0.33


def test_a_context_rank_takes_its_share_of_a_hybrids_step(tmp_path):
    rows = rows_from(
        "context_memory.py", tmp_path, "--hybrid", "qwen3_5_text", "--lengths", "6144", "--ranks", "1", "2"
    )
    assert rows["2 ranks, 6144 tokens"]["share"] < 0.58


def test_hybrids_have_the_loss_of_plain_transformers(tmp_path):
    sizes = "--widths", "128", "--lengths", "70", "--tokens", "70", "--warm-up", "0"
    for row in rows_from("hybrids.py", tmp_path, *sizes, "--peers", "eager").values():
        assert row["loss"] == pytest.approx(row["eager's loss"], rel=1e-5)


def test_families_at_published_switches_have_the_gradients_of_plain_transformers(tmp_path):
    sizes = "--small", "--length", "16", "--new-tokens", "2"
    rows = rows_from("published_widths.py", tmp_path, *sizes, "--models", "Qwen/Qwen3.5-0.8B", "openai/gpt-oss-20b")
    assert len(rows) == 2 and all(0 < row["error"] < 1e-5 for row in rows.values())


def test_whole_blocks_have_the_loss_of_their_peers(tmp_path):
    for row in rows_from("whole_blocks.py", tmp_path, "--length", "20", "--warm-up", "0").values():
        assert [row["loss, by layers"], row["loss, eager"]] == pytest.approx([row["loss, whole"]] * 2, rel=1e-5)


def test_checkpoint_memory_has_a_row_for_loading_and_saving_each_form(small_gpt2, tmp_path):
    rows = rows_from("checkpoint_memory.py", tmp_path, "--model", small_gpt2, "--tp", "1", "--pp", "1")
    assert len(rows) == 4 and all(row["peak MB"] > row["share MB"] > 0 for row in rows.values())


def test_qlora_has_the_loss_of_stock_peft_and_a_peak_while_loading(tmp_path):
    models.plain("LlamaForCausalLM", hidden_size=192, intermediate_size=128).save_pretrained(tmp_path)
    rows = rows_from("qlora.py", tmp_path, "--model", tmp_path, "--length", "16", "--pp", "1")
    assert rows["step, oslo"]["loss"] == pytest.approx(rows["step, peft"]["loss"], rel=1e-5)
    assert rows["load"]["peak MB"] > rows["load"]["share MB"] > 0


def test_nf4_logits_are_near_bitsandbytes_and_int8_ones_nearer_the_unquantized(tmp_path):
    rows = rows_from("quantized_logits.py", tmp_path, "--batch-size", "1", "--length", "32")
    assert rows["nf4, oslo"]["from bitsandbytes"] < rows["nf4, oslo"]["from unquantized"] / 4
    assert 0 < rows["int8, oslo"]["from unquantized"] < rows["int8, bitsandbytes"]["from unquantized"]


def test_the_plan_for_qlora_has_a_real_runs_bytes_and_its_peak_within_15_percent(tmp_path):
    (row,) = rows_from("plan_accuracy.py", tmp_path, "--quantization", "nf4", "--cases", "2x2x1, LoRA").values()
    assert row["parameters, predicted"] == row["sent, predicted"] == 1
    assert row["peak, predicted"] == pytest.approx(1, abs=0.15)


def test_preprocessing_gives_the_peers_tokens(small_gpt2, tmp_path):
    options = "--megabytes", "0.05", "--documents", "1000", "--warm-up", "0", "--peers", "map-threads"
    rows = rows_from("preprocess.py", tmp_path, "--tokenizer", small_gpt2, *options)
    assert rows["oslo"]["tokens"] == rows["map-threads"]["tokens"] < rows["oslo, 10x the input"]["tokens"] / 9


def test_the_trainer_and_the_bare_loop_train_alike(tmp_path):
    models.plain("LlamaForCausalLM").save_pretrained(tmp_path)
    rows = rows_from("trainer.py", tmp_path, "--model", tmp_path, "--length", "16", "--sides", "bare", "adamw")
    assert rows["adamw"]["loss"] == pytest.approx(rows["bare"]["loss"], rel=1e-5)


def test_trls_trainers_and_oslos_train_alike(small_gpt2, tmp_path):
    rows = rows_from("trl_trainers.py", tmp_path, "--model", small_gpt2, "--length", "16")
    for method in ("SFT", "DPO"):  # the two sides draw other dropout masks
        assert rows[f"{method}, oslo"]["loss"] == pytest.approx(rows[f"{method}, trl"]["loss"], rel=0.01)


def test_a_grpo_step_times_the_rollouts_of_each_side(small_gpt2, tmp_path):
    sizes = "--length", "24", "--new-tokens", "5", "--answers", "2"
    sides = "--sides", "trl", "oslo-tensor-ranks"
    rows = rows_from("grpo_step.py", tmp_path, "--model", small_gpt2, *sizes, *sides)
    assert len(rows) == 2 and all(0 < row["rollouts"] < row["seconds"] and row["tokens"] == 5 for row in rows.values())


def test_a_grpo_run_draws_both_curves(small_gpt2, tmp_path):
    steps = "--steps", "2", "--evaluate-every", "1"
    rows = rows_from("grpo_learning.py", tmp_path, "--model", small_gpt2, *steps, "--picture", tmp_path / "curves.png")
    assert len(rows) == 2 and all(0 == row["seconds 0"] < row["seconds 1"] < row["seconds 2"] for row in rows.values())
    assert (tmp_path / "curves.png").stat().st_size


def test_distillation_samples_and_learns_alike_on_both_sides(chatty, tmp_path, monkeypatch):
    monkeypatch.setenv("OSLO_ROLLOUTS", "generate")  # for TRL's very completions
    shutil.copytree(chatty, teacher := tmp_path / "teacher")
    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(chatty)).save_pretrained(teacher)
    sizes = "--length", "8", "--new-tokens", "4", "--batch-size", "2"
    rows = rows_from("distillation.py", tmp_path, "--model", chatty, "--teacher", teacher, *sizes)
    assert rows["oslo"]["tokens"] == rows["trl"]["tokens"] == 4
    assert rows["oslo"]["loss"] == pytest.approx(rows["trl"]["loss"], rel=1e-4)


@pytest.mark.parametrize("case", ["step, LoRA", "generate_batch", "trainer, oslo's own", "command, merge"])
def test_an_interface_is_timed_beside_its_peer(chatty, tmp_path, case):
    rows = rows_from("interfaces.py", tmp_path, "--model", chatty, "--cases", case, "--sizes", "small")
    ((name, row),) = rows.items()
    assert name.startswith(case) and row["lead"] == pytest.approx(row["peer, s"] / row["oslo, s"])


def test_the_plan_has_the_bytes_of_a_real_run_and_its_peak_within_15_percent(tmp_path):
    cases = "2x2x1, checkpointing", "2x1x2, DDP", "1x2x2, ZeRO 1", "1x1x2, ZeRO 2", "2x2x1, LoRA", "2x1x2, LOMO"
    cases += "1x1x2, FSDP2", "1x2x2, FSDP2"
    for row in rows_from("plan_accuracy.py", tmp_path, "--tied", "--length", "32", "--cases", *cases).values():
        assert row["parameters, predicted"] == row["sent, predicted"] == 1 and row["sent MB"] > 1
        assert row["peak, predicted"] == pytest.approx(1, abs=0.15)


def test_every_kernel_has_a_row(tmp_path):
    rows = rows_from("each_kernel.py", tmp_path, "--rows", "64", "--width", "64")
    assert {kernel for row in rows.values() for kernel in row["kernels"]} == {
        name for name in dir(native.library("cpu")) if name.islower() and not name.startswith(("_", "is_"))
    } - {"hold_same_items"}  # which compares Python objects for the decoding step
