"""Each recipe takes the memory that its heading says, and each family's first command finds a layout."""

import re
import shlex
from pathlib import Path

import pytest

from oslo.planning import search
from oslo.planning.job import Choice, Workload
from oslo.planning.search import estimate
from oslo.training import PeftType, TrainConfig
from oslo.verification.published import FAMILIES
from tests.support.commands import printed_by
from tests.support.published import checkpoint_named, write_real_config
from tests.support.ranks import in_new_process

ROOT = Path(__file__).parents[1]
RECIPES = sorted(ROOT.glob("examples/recipes/*.yaml"))
FIRST_COMMANDS = dict(re.findall(r"\| (.*) \| `oslo (.*)` \|", (ROOT / "docs/twelve-families.md").read_text()))


def planned_gb(config, source, gpus, gb):
    rows = config.train_micro_batch_size * config.gradient_accumulation_steps * config.dp_size
    mode = "full" if config.peft_type == PeftType.ALL else "lora"
    job = Workload(source, gpus, gb * 10**9, config.max_seq_len, mode, rows, config.precision, packing=config.packing)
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
    with search.Planner.of(
        search.outline(source, config.precision, config.quantization, for_lora=mode == "lora"), mode
    ) as planner:
        found = estimate(planner.profiler, job, choice)
    return found and found.memory.total / 1e9


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_fits_the_devices_that_it_names(tmp_path, path):
    config = TrainConfig.from_file(path)
    gpus, gb, stated = re.search(r"Planned for (\d+) x (\d+) GB: ([\d.]+) GB", path.read_text()).groups()
    assert config.tp_size * config.pp_size * config.cp_size * config.dp_size == int(gpus)
    source = config.model
    if checkpoint := checkpoint_named(source):  # which needs a licence, or is too large to fetch
        write_real_config(checkpoint, source := str(tmp_path))
    assert in_new_process(planned_gb, config, source, int(gpus), int(gb)) == pytest.approx(float(stated), 0.03, 0.05)


@pytest.mark.slow
def test_the_small_recipe_runs_as_its_heading_says_and_lowers_the_held_out_loss(ranks, tmp_path):
    (path,) = (path for path in RECIPES if "smollm2" in path.name)
    words = shlex.split(re.search(r"#   oslo (train .*)", path.read_text())[1])
    ranks.run(4, printed_by, [*words, "--output-dir", tmp_path], ROOT)
    (log,) = tmp_path.glob("logs/eval*loss.csv")
    first, *_, last = (float(line.split(",")[1]) for line in log.read_text().splitlines()[1:])
    assert last < first


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_first_command_is_a_recipe_or_a_plan_that_fits(tmp_path, family):
    command, source, *flags = FIRST_COMMANDS[family].split()
    names = [checkpoint.name for checkpoint in FAMILIES[family]]
    if command == "train":
        assert checkpoint_named(TrainConfig.from_file(ROOT / source).model).name in names
        return
    assert source in names
    write_real_config(checkpoint_named(source), tmp_path)
    assert re.search(r"oslo (train|run) ", in_new_process(printed_by, [command, tmp_path, *flags]))
