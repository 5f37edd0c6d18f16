"""Each file in examples/recipes is a valid config, and takes the memory that its heading says `oslo plan` gives."""

import re
import shlex
from pathlib import Path

import pytest
import transformers

from oslo.planning import search
from oslo.planning.job import Choice, Workload
from oslo.planning.search import estimate
from oslo.training import PeftType, TrainConfig
from tests.support.commands import printed_by
from tests.support.ranks import in_new_process

ROOT = Path(__file__).parents[1]
RECIPES = sorted(ROOT.glob("examples/recipes/*.yaml"))
_LLAMA_3 = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
# The sizes of the models that need a licence or are too large to fetch.
SHAPES = {
    "meta-llama/Llama-3.1-8B-Instruct": transformers.LlamaConfig(intermediate_size=14336, **_LLAMA_3),
    "meta-llama/Llama-3.3-70B-Instruct": transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **_LLAMA_3
    ),
    "Qwen/Qwen3-30B-A3B": transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, norm_topk_prob=True),
}


def planned_gb(config, source, gpus, gb):
    rows = config.train_micro_batch_size * config.gradient_accumulation_steps * config.dp_size
    mode = "full" if config.peft_type == PeftType.ALL else "lora"
    job = Workload(source, gpus, gb * 10**9, config.max_seq_len, mode, rows, config.precision)
    choice = Choice(
        tensor=config.tp_size,
        pipeline=config.pp_size,
        data=config.dp_size,
        micro_batch=config.pipeline_micro_batch_size if config.pp_size > 1 else config.train_micro_batch_size,
        checkpointing=config.gradient_checkpointing,
        fsdp=config.fsdp,
        context=config.cp_size,
        expert=config.ep_size,
        tile_size=config.mlp_tile_size,
    )
    with search.Planner.of(search.outline(source, config.precision, config.quantization), mode) as planner:
        found = estimate(planner.profiler, job, choice)
    return found and found.memory.total / 1e9


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_fits_the_devices_that_it_names(tmp_path, path):
    config = TrainConfig.from_file(path)
    gpus, gb, stated = re.search(r"Planned for (\d+) x (\d+) GB: ([\d.]+) GB", path.read_text()).groups()
    assert config.tp_size * config.pp_size * config.cp_size * config.dp_size == int(gpus)
    source = config.model
    if source in SHAPES:
        SHAPES[source].save_pretrained(source := str(tmp_path))
    assert in_new_process(planned_gb, config, source, int(gpus), int(gb)) == pytest.approx(float(stated), 0.03, 0.05)


@pytest.mark.slow
def test_the_small_recipe_runs_as_its_heading_says_and_lowers_the_held_out_loss(ranks, tmp_path):
    (path,) = (path for path in RECIPES if "smollm2" in path.name)
    words = shlex.split(re.search(r"#   oslo (train .*)", path.read_text())[1])
    ranks.run(4, printed_by, [*words, "--output-dir", tmp_path], ROOT)
    (log,) = tmp_path.glob("logs/eval*loss.csv")
    first, *_, last = (float(line.split(",")[1]) for line in log.read_text().splitlines()[1:])
    assert last < first
