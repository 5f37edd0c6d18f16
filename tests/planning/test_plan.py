"""`oslo plan` and the simulation. tests/test_benchmarks.py compares plans with real runs."""

import contextlib
import io
import json
import shlex
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import transformers

from benchmarks.rehearsal import rehearse
from oslo.cli import main, make_parser
from oslo.cli.arguments import given_fields
from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh, rank_grid
from oslo.families.shrink import shrink
from oslo.families.vision import image_modules
from oslo.modeling import passes
from oslo.planning import search
from oslo.planning.job import Choice, Workload
from oslo.planning.ledger import Ledger
from oslo.planning.search import stages_of
from oslo.planning.shapes import aten, operands, run_on_meta
from oslo.planning.simulation import META, as_rank, on_shapes
from oslo.serving import DeployConfig
from oslo.training import TrainConfig
from oslo.verification.defaults import default_config
from oslo.verification.published import CHECKPOINTS, FAMILIES
from tests.support import models
from tests.support.compare import error_from
from tests.support.published import write_real_config
from tests.support.ranks import in_new_process

_SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Of 8B, in a folder whose name needs quotes."""
    folder = tmp_path_factory.mktemp("plan") / "it's $big"
    transformers.LlamaConfig(**_SIZES, num_key_value_heads=8, vocab_size=128256).save_pretrained(folder)
    return str(folder)


def outcome(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main(["plan", *map(str, arguments)])
        except SystemExit as error:
            return output.getvalue(), error.code
    return output.getvalue(), None


def planned(model, gpus, memory, *flags):
    text, error = in_new_process(outcome, [model, "--gpus", gpus, "--gpu-memory", memory, "--json", *flags])
    return json.loads(text), error


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("mode", ["full", "lora", "lomo", "inference"])
def test_every_layout_fits_is_supported_and_comes_with_a_command_that_parses(llama, mode):
    plan, error = planned(llama, 4, "80GB", "--mode", mode, "--batch-size", 4)
    assert error is None and plan["parameters"] == 8_030_261_248 and len(plan["layouts"]) > 2
    assert plan["layouts"][0]["relative_time"] == 1 and min(one["relative_time"] for one in plan["layouts"]) > 0.98
    for one in plan["layouts"]:
        assert one["tensor"] * one["pipeline"] * one["data"] == 4 and one["traffic"]["between_nodes"] == 0
        assert 16e9 / 4 < one["memory"]["total"] == sum(one["memory"].values()) / 2 <= 72e9
        cls = DeployConfig if mode == "inference" else TrainConfig
        config = cls.from_values(given_fields(make_parser().parse_args(shlex.split(one["command"])[1:]), cls))
        assert config.model == llama and config == cls(
            **one["config"], **({} if cls is DeployConfig else {"data": "FILE"})
        )
        if mode == "inference":  # 2 x 32 blocks x 8 heads x 128 x 2 bytes a token
            cache = 4 * 2048 * 131072 / one["tensor"] / one["pipeline"]
            assert 0.8 * cache < one["memory"]["activations"] < cache + 1e9
        else:
            assert config.batch_size * config.gradient_accumulation_steps * config.dp_size == 4


@pytest.mark.slow
def test_when_nothing_fits_it_fails_and_names_a_number_that_does(llama):
    plan, error = planned(llama, 1, "8GB")
    assert not plan["layouts"] and f"{plan['gpus_needed']} GPUs would do" in error
    assert planned(llama, plan["gpus_needed"], "8GB")[0]["layouts"]
    assert not planned(llama, plan["gpus_needed"] // 2, "8GB")[0]["layouts"]


def config_from(layout):
    arguments = make_parser().parse_args(shlex.split(layout["command"])[1:])
    return TrainConfig.from_values(given_fields(arguments, TrainConfig))


def test_the_state_goes_to_the_host_only_if_nothing_else_fits(llama):
    (layout,) = planned(llama, 1, "24GB")[0]["layouts"]
    assert config_from(layout).fsdp_cpu_offload and layout["host_memory"] >= 16 * 8_030_261_248
    assert not any(one["offloads_state"] for one in planned(llama, 4, "80GB")[0]["layouts"])


@pytest.mark.slow
def test_a_long_row_gets_context_ranks_offloading_and_tiles(llama):
    first = planned(llama, 2, "80GB", "--mode", "lora", "--seq-len", 600_000, "--batch-size", 1)[0]["layouts"][0]
    config = config_from(first)
    assert config.cp_size == 2 and config.offload_activations and config.mlp_tile_size
    assert first["host_memory"] == 32 * 300_000 * 4096 * 2  # each block's input


def test_expert_ranks_hold_a_share_of_the_experts_and_send_tokens(tmp_path):
    transformers.MixtralConfig(num_hidden_layers=2).save_pretrained(tmp_path)
    layouts = planned(tmp_path, 2, "80GB", "--mode", "lora", "--batch-size", 2)[0]["layouts"]
    whole, divided = (
        next(one for one in layouts if (one["data"], one["expert"], one["fsdp"], one["zero"]) == (2, size, False, None))
        for size in (1, 2)
    )
    assert config_from(divided).ep_size == 2
    assert whole["memory"]["weights"] - divided["memory"]["weights"] == 2 * 4 * 3 * 4096 * 14336 * 2
    # Of the 28 pairs of experts, 22 have one on the other rank. Such a token goes there and back, in each pass.
    tokens_sent = divided["traffic"]["within_nodes"] - whole["traffic"]["within_nodes"]
    assert tokens_sent == pytest.approx(22 / 28 * 2 * 2 * 2 * 2048 * 4096 * 2, rel=0.01)


def test_fsdp_is_offered_with_stages_too_and_holds_a_part_of_fp32_weights(llama):
    layouts = [one for one in planned(llama, 8, "80GB")[0]["layouts"] if one["fsdp"]]
    assert any(one["pipeline"] > 1 for one in layouts)
    flat = next(one for one in layouts if one["data"] == 8)
    assert flat["memory"]["weights"] == flat["memory"]["gradients"] == 4 * 8_030_261_248 // 8
    assert "--fsdp" in flat["command"] and "--ds-config" not in flat["command"]


def traffic(model):
    job = Workload(model, 8, 0, 128, "lora", 2, gpus_per_node=4)
    with search.Planner.of(search.outline(model, "bf16"), job.mode) as planner:
        return [
            stages_of(planner.profiler, job, one)[0].traffic()
            for one in (Choice(4, 1, 2), Choice(2, 2, 2), Choice(8, 1, 1))
        ]


def test_traffic_between_machines_follows_the_order_of_the_ranks(llama):
    replicas, stages, slices = in_new_process(traffic, llama)
    assert replicas.between_nodes == replicas.data > 0 and stages.between_nodes == stages.pipeline > 0
    assert slices.between_nodes == slices.tensor / 4  # two of a ring's eight links


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (transformers.BertConfig(), [], "plans for causal language models"),
        (transformers.Emu3Config(), [], "cannot be built from this config: AttributeError"),  # no vocabulary_map
        (transformers.GPT2Config(), ["--seq-len", 2000], "positions for 1024 tokens"),
        (transformers.GPT2Config(), ["--gpu-memory", "80"], "Give it a unit"),
        (transformers.GPT2Config(), ["--gpus", 12], "not whole machines of 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_message(tmp_path, config, flags, words):
    config.save_pretrained(tmp_path)
    assert words in outcome([tmp_path, "--gpus", 1, "--gpu-memory", "8GB", *flags])[1]


@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("jetmoe", None),  # counts its router's choices in floats
        ("openai-gpt", None),  # its blocks return lists
        ("dory", "cannot plan for DoryForCausalLM: a plan adds up its blocks one after another"),
        ("mllama", "its block 3 does not run on text"),
        ("blt", "its step does not run on shapes alone (RuntimeError"),
        ("gemma3n", "requires the timm library"),  # which no extra brings
    ],
)
def test_an_unusual_model_gets_a_plan_or_the_reason_why_not(tmp_path, model_type, words):
    shrink(default_config(model_type)).save_pretrained(tmp_path)
    text, error = in_new_process(outcome, [tmp_path, "--gpus", 2, "--gpu-memory", "8GB", "--seq-len", 64])
    assert words in error if words else (error is None and "oslo train" in text)


def memory_of_a_replica(folder, mode, replicas, micro_batches):
    job = Workload(folder, replicas, 0, 32, mode, replicas * micro_batches, "fp32")
    with search.Planner.of(search.outline(folder, "fp32"), job.tuning) as planner:
        return stages_of(planner.profiler, job, Choice(1, 1, replicas, None, 1))[0].memory()


@pytest.mark.parametrize("mode", ["full", "sft"])
def test_ddp_holds_its_buckets_beside_gradients_that_add_up(llama, mode):
    alone, replica = (in_new_process(memory_of_a_replica, llama, mode, replicas, 2) for replicas in (1, 2))
    assert replica.total == alone.total + alone.gradients


def planned_and_rehearsed(folder, choice, stage):
    job, ranks = Workload(folder, 256, 0, 32, "full", 3 * choice.data), 256
    with search.Planner.of(search.outline(folder, "bf16"), job.mode) as planner:
        plan = stages_of(planner.profiler, job, choice)[stage]
        expected, slice_ = (plan.parameter_bytes, plan.traffic()), planner.profiler.fullest_rank(choice.tensor)
    rank = stage * ranks // choice.pipeline + slice_
    found = rehearse(search.outline(folder, "bf16"), choice.layout, rank, ranks, 3, 32, choice.checkpointing)
    return (found.parameter_bytes, found.sent), (expected[0], expected[1].tensor + expected[1].pipeline)


def test_experts_are_planned_in_fp32_too(tmp_path):
    transformers.MixtralConfig(num_hidden_layers=2).save_pretrained(tmp_path)
    flags = "--mode", "lora", "--batch-size", 1, "--precision"
    half, full = (planned(tmp_path, 1, "80GB", *flags, name)[0]["layouts"][0]["memory"] for name in ("bf16", "fp32"))
    assert full["weights"] == pytest.approx(2 * half["weights"], rel=0.01)
    assert full["activations"] == pytest.approx(2 * half["activations"], rel=0.25)


_EXPERTS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("config", "choice", "stage"),
    [
        (models.config_for("GPT2LMHeadModel"), Choice(2, 2, 64), 0),
        (models.config_for("GPTNeoForCausalLM"), Choice(2, 2, 64, checkpointing=True), 1),
        (models.config_for("LlamaForCausalLM"), Choice(4, 4, 16), 1),  # more ranks than KV heads
        (transformers.MixtralConfig(**_EXPERTS, num_key_value_heads=2, vocab_size=101), Choice(2, 2, 64), 1),
        (models.config_for("LlamaForCausalLM"), Choice(2, 2, 64, schedule="interleaved"), 1),
        (models.config_for("GPT2LMHeadModel"), Choice(2, 2, 64, schedule="zero_bubble"), 0),
    ],
    ids=["gpt2", "gpt_neo", "llama", "mixtral", "interleaved", "zero_bubble"],
)
def test_one_rank_of_256_runs_a_step_on_shapes_and_agrees_with_the_plan(tmp_path, config, choice, stage):
    config.save_pretrained(tmp_path)
    found, expected = in_new_process(planned_and_rehearsed, str(tmp_path), choice, stage)
    assert found == expected and all(found)


def misplaced():
    with as_rank(0, 2), on_shapes():
        return error_from(torch.mm, torch.ones(2, 2, device="meta"), torch.ones(2, 2)), error_from(
            dist.all_reduce, torch.ones(2)
        )


def test_the_simulation_finds_a_tensor_on_the_wrong_device():
    mixed, sent = in_new_process(misplaced)
    assert "on the CPU and on the device" in mixed and "NCCL cannot send" in sent


def test_the_host_limits_offloading(llama):
    (layout,) = planned(llama, 1, "24GB", "--host-memory", "160GB")[0]["layouts"]
    assert 128e9 < layout["host_memory"] < 0.9 * 160e9
    plan, error = planned(llama, 1, "24GB", "--host-memory", "128GB")
    assert not plan["layouts"] and "with 128GB in a host" in error


def test_packing_reaches_the_command_and_is_refused_as_training_would(llama, tmp_path):
    first = planned(llama, 1, "80GB", "--mode", "lora", "--batch-size", 1, "--packing")[0]["layouts"][0]
    assert config_from(first).packing
    transformers.BloomConfig().save_pretrained(tmp_path)
    assert "keep packed records apart" in outcome([tmp_path, "--gpus", 1, "--gpu-memory", "8GB", "--packing"])[1]


def tower_planned_and_kept(folder):
    """Bytes for each token of an image: by the plan, and by all the tower's blocks on shapes."""
    whole = search.outline(folder, "bf16", with_tower=True)
    with search.Planner.of(whole, "full", has_images=True) as planner:
        cost = planner.profiler.tower(1, 0, False)
        passes.shard(whole, Layout(), Mesh(rank_grid(1, 1, 1), META, timedelta(minutes=1)))
        whole.fuse().train()
        with on_shapes(), Ledger() as ledger:
            pixels, grid = torch.ones(1024, 1536, device=META), torch.tensor([[1, 32, 32]]).to(META)
            features = whole.model.get_image_features(pixels, grid)
        return cost.kept, ledger.level / len(features.pooler_output[0])


@pytest.mark.slow
def test_a_tower_counts_with_its_weights_and_its_activations(tmp_path):
    write_real_config(CHECKPOINTS["Qwen/Qwen3.5-0.8B"], tmp_path)
    text, images = (planned(tmp_path, 1, "80GB", "--batch-size", 1, "--image-tokens", count)[0] for count in (0, 2000))
    tower = images["parameters"] - text["parameters"]
    without, with_ = (plan["layouts"][0]["memory"] for plan in (text, images))
    assert tower > 9e7 and with_["weights"] - without["weights"] == pytest.approx(2 * tower, rel=1e-3)
    by_token, kept = in_new_process(tower_planned_and_kept, str(tmp_path))
    assert by_token == pytest.approx(kept, rel=0.05)
    assert with_["activations"] - without["activations"] > 0.5 * 2000 * kept  # the peak of text comes later


def brief_and_exhaustive(folder):
    job = Workload(folder, 8, 80 * 10**9, 4096, "lora")
    with search.Planner.of(search.outline(folder, "bf16"), job.mode) as planner:
        brief = planner.plan(job)
        unexamined = planner.unexamined
    with search.Planner.of(search.outline(folder, "bf16"), job.mode) as planner:
        guesses = {one: search.estimate(planner.profiler, job, one.choice, is_guess=True) for one in brief}
        return brief, unexamined, guesses, planner.plan(job, is_exhaustive=True)


@pytest.mark.slow
def test_a_search_that_ends_early_has_the_fastest_layouts(tmp_path):
    write_real_config(CHECKPOINTS["Qwen/Qwen3.5-35B-A3B"], tmp_path)
    brief, unexamined, guesses, everything = in_new_process(brief_and_exhaustive, str(tmp_path))
    assert unexamined and {*brief} < {*everything} and brief[:3] == everything[:3]
    assert all(guess.memory.total <= found.memory.total for found, guess in guesses.items())


def work_of_plan(folder, gpus):
    whole = search.outline(folder, "bf16", with_tower=True)
    has_images = any(image_modules(whole))
    with search.Planner.of(whole, "full", has_images) as planner:
        found = planner.plan(Workload(folder, gpus, 80 * 10**9, 4096, image_tokens=1024 * has_images))
        return len(found), planner.profiler.operators


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_planned_at_its_real_size_with_bounded_work(tmp_path, family):
    write_real_config(FAMILIES[family][0], tmp_path)
    layouts, operators = in_new_process(
        work_of_plan, str(tmp_path), 512 if "DeepSeek" in family or "GLM" in family else 64
    )
    assert layouts and operators < 60_000


def test_shapes_from_memory_are_torchs_own():
    def made(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=META)

    for rows in (3, 5, 5):
        turned = made(rows, 7, 4).transpose(0, 1)
        for operator, *args in [
            (aten.mul.Tensor, turned, made(4, dtype=torch.float32)),
            (aten.add.Tensor, made(7, 1, 4), turned),
            (aten.where.self, made(7, rows, 1, dtype=torch.bool), turned, made()),
            (aten.div.Tensor, made(rows, dtype=torch.int64), 2),
            (aten.addmm.default, made(2), made(rows, 4), made(4, 2)),
            (aten.sort.default, turned),
            (aten.cat.default, [turned, turned], 1),
        ]:
            results = run_on_meta(operator, tuple(args), {}, operands(*args)), operator(*args)
            found, expected = ([(one.shape, one.stride(), one.dtype) for one in operands(result)] for result in results)
            assert found == expected, operator
