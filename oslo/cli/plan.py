"""List the layouts on which a model fits, best first, from its config alone. Needs no GPU."""

import argparse
import gc
import json
import math
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, get_args

from oslo.cli.arguments import add_revision, positive
from oslo.imports import importing_libraries
from oslo.planning.job import MODES, USABLE, Workload
from oslo.planning.trl_scripts import SCRIPTS
from oslo.progress import announce
from oslo.settings import QuantizationName

if TYPE_CHECKING:
    from oslo.modeling.mixin import ParallelMixin
    from oslo.planning.search import Estimate

_IMAGE_TOKENS = 1024
_GROUP = 8
_MODES_OF_FLAGS = {
    "packing": ("full", "lora", "lomo", "sft"),
    "lora": tuple(SCRIPTS),
    "completion_len": ("grpo", "distill"),
    "num_generations": ("grpo",),
    "beta": ("grpo",),
    "teacher": ("distill",),
    "teacher_quantization": ("distill",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="hub name or folder; only its config is read")
    add_revision(parser)
    add("--gpus", type=positive, required=True, metavar="N", help="in all")
    add("--gpu-memory", required=True, metavar="SIZE", help="of one, such as 80GB")
    add("--host-memory", metavar="SIZE", help="of one machine, which limits offloading (default: no limit)")
    add(
        "--mode",
        choices=MODES,
        help="full is AdamW; sft, dpo, grpo and distill run TRL (default: full, or lora if quantized)",
    )
    add(
        "--quantization", choices=get_args(QuantizationName), help="of the weights, for lora or inference; nf4 is QLoRA"
    )
    add("--seq-len", type=positive, metavar="L", help="tokens in a row (default: 2048, or the model's limit)")
    add(
        "--batch-size",
        type=positive,
        metavar="B",
        help="rows in a step, or pairs with dpo, over all replicas (default: 4 a GPU; 1 with lomo; a group with grpo); "
        "for inference, on each replica (8)",
    )
    add("--packing", action="store_true", help="each row holds several records, and no image")
    add(
        "--image-tokens",
        type=int,
        metavar="N",
        help=f"of a row, those that come from images (default: {_IMAGE_TOKENS} or half, if the model has a tower); "
        "0 is text alone",
    )
    add("--lora", action="store_true", help="with a mode that runs TRL: train an adapter (default: if quantized)")
    add("--completion-len", type=positive, metavar="L", help="with grpo or distill: a row's sampled tokens (half)")
    add("--num-generations", type=positive, metavar="N", help=f"with grpo: rows for each prompt (default: {_GROUP})")
    add("--beta", type=float, help="with grpo: the weight of the KL term, which needs a reference model (default: 0)")
    add("--teacher", metavar="MODEL", help="with distill: its hub name or folder")
    add("--teacher-quantization", choices=get_args(QuantizationName), help="with distill: of the teacher's weights")
    add("--precision", default="bf16", choices=("bf16", "fp32"), help="default: %(default)s")
    add("--gpus-per-node", type=positive, default=8, metavar="N", help="default: %(default)s")
    add("--top", type=positive, default=8, metavar="N", help="layouts in the table (default: %(default)s)")
    add("--exhaustive", action="store_true", help="also examine the layouts that look slow, which may take minutes")
    add("--json", action="store_true", help="print every layout that was found, with sizes in bytes")


def _size(text: str, flag: str) -> int:
    from oslo.checkpoint.tensor_file import size_in_bytes

    if (size := size_in_bytes(text, flag)) < 10**6:
        raise ValueError(f"{flag} is {size} bytes. Give it a unit, as in 80GB.")
    return size


def _model_and_job(arguments: argparse.Namespace) -> tuple["ParallelMixin", Workload]:
    from oslo.families.vision import image_modules
    from oslo.planning import search
    from oslo.quantization.config import is_quantized
    from oslo.training.data.feeding import check_packing

    given = {
        name: getattr(arguments, name)
        for name in ("batch_size", "precision", "gpus_per_node", "quantization", "revision", "packing")
    }
    given["gpu_memory"] = _size(arguments.gpu_memory, "--gpu-memory")
    given["host_memory"] = arguments.host_memory and _size(arguments.host_memory, "--host-memory")
    if arguments.gpus > arguments.gpus_per_node and arguments.gpus % arguments.gpus_per_node:
        raise ValueError(
            f"{arguments.gpus} GPUs are not whole machines of {arguments.gpus_per_node}. Set --gpus-per-node."
        )
    for name, modes in _MODES_OF_FLAGS.items():
        if getattr(arguments, name) and (arguments.mode or "full") not in modes:
            raise ValueError(f"--{name.replace('_', '-')} is for --mode {' or '.join(modes)}. Leave it out.")
    runs_trl = arguments.mode in SCRIPTS
    may_have_images = not arguments.packing and arguments.mode != "inference" and arguments.image_tokens != 0
    whole = search.outline(
        arguments.model,
        arguments.precision,
        arguments.quantization,
        arguments.revision,
        with_tower=may_have_images or runs_trl,  # TRL loads the class that the config names
        for_lora=arguments.mode == "lora" or arguments.lora,
    )
    given["mode"] = arguments.mode or ("lora" if is_quantized(whole.config) else "full")
    if is_quantized(whole.config) and given["mode"] in ("full", "lomo"):
        raise ValueError("Quantized weights cannot be trained. Use --mode lora or inference.")
    if arguments.packing:
        check_packing(whole, 0)

    length = search.checked_length(whole, arguments.seq_len)
    if may_have_images and any(image_modules(whole)):
        given["image_tokens"] = arguments.image_tokens or min(_IMAGE_TOKENS, length // 2)
    elif arguments.image_tokens:
        raise ValueError("--image-tokens is for training a model that takes images, without --packing.")
    if not 0 <= given.get("image_tokens", 0) <= length:
        raise ValueError(f"--image-tokens must be from 0 to the {length} tokens of a row.")
    job = Workload(arguments.model, arguments.gpus, seq_len=length, **given)
    return whole, _for_trl(job, whole, arguments) if runs_trl else job


def _for_trl(job: Workload, whole: "ParallelMixin", arguments: argparse.Namespace) -> Workload:
    from oslo.adapters.targets import default_targets
    from oslo.quantization.config import is_quantized

    if arguments.lora or is_quantized(whole.config):
        targets = default_targets(whole, "all" if job.image_tokens else "none")["target_modules"]
        job = replace(job, lora_targets=(targets,) if isinstance(targets, str) else tuple(targets))
    if job.mode in ("sft", "dpo"):
        return job
    job = replace(job, completion_len=arguments.completion_len or job.seq_len // 2)
    if not 0 < job.completion_len < job.seq_len:
        raise ValueError(f"--completion-len must leave room for a prompt in the {job.seq_len} tokens of a row.")
    if job.mode == "distill":
        return replace(job, teacher=arguments.teacher, teacher_quantization=arguments.teacher_quantization)
    job = replace(job, num_generations=arguments.num_generations or _GROUP, beta=arguments.beta or 0.0)
    if job.num_generations < 2 or job.rows % job.num_generations:
        raise ValueError(f"--num-generations must be at least 2, and divide the {job.rows} rows of --batch-size.")
    if not 0 <= job.beta < math.inf:
        raise ValueError(f"--beta must be 0 or a positive number, not {job.beta}.")
    return job


def _teacher(job: Workload, student: "ParallelMixin") -> "ParallelMixin | None":
    from oslo.planning import search

    if job.mode != "distill":
        return None
    if job.teacher is None:
        raise ValueError("--mode distill needs --teacher.")
    teacher = search.outline(job.teacher, job.precision, job.teacher_quantization, with_tower=True)
    sizes = [model.config.get_text_config().vocab_size for model in (student, teacher)]
    if sizes[0] != sizes[1]:
        raise ValueError("The student has {} tokens and the teacher {}. TRL needs one vocabulary.".format(*sizes))
    search.checked_length(teacher, job.seq_len)
    return teacher


def run(arguments: argparse.Namespace) -> None:
    # Imports and models make millions of objects that all stay, which each collection would look through.
    gc.disable()
    try:
        _plan(arguments)
    finally:
        gc.enable()


def _plan(arguments: argparse.Namespace) -> None:
    announce(f"Tracing {arguments.model} at the layouts that may fit")
    with importing_libraries():
        from oslo.planning import search
        from oslo.planning.stage import bucket_for
        from oslo.quantization.config import is_quantized

    whole, job = _model_and_job(arguments)
    with search.Planner.of(whole, job.tuning, job.image_tokens > 0, _teacher(job, whole)) as planner:
        found = planner.plan(job, arguments.exhaustive)
        bucket = bucket_for(planner.profiler)
        needed = None if found else planner.gpus_needed(job)
        nearest = None if found else planner.nearest(job)
    layouts = [_described(job, one, found[0].seconds, bucket) for one in found]
    if arguments.json:
        facts: dict[str, Any] = {
            "batch_size": job.records,
            "parameters": planner.profiler.elements,
            "gpus_needed": needed,
        }
        facts["unexamined"] = planner.unexamined
        if nearest is not None:
            shortfall = {"missing": nearest.memory.total - job.room}
            facts["nearest"] = _described(job, nearest, nearest.seconds, bucket) | shortfall
        print(json.dumps(asdict(job) | facts | {"layouts": layouts}, indent=1))
    elif layouts:
        _print_table(job, planner.profiler.elements, layouts, arguments.top, planner.unexamined)
    if not layouts:
        advice = f"{needed} GPUs would do" if needed else f"Nor would {search.MOST_GPUS} GPUs do"
        others = "lower --seq-len or --batch-size"
        if job.mode == "full":
            others += ", or try --mode lora or lomo"
        elif job.tuning == "full":
            others += ", or try --lora"
        elif job.mode != "lomo" and not is_quantized(whole.config):
            others += ", or try --quantization nf4"
        elif job.quantization not in (None, "nf4-double"):
            others += ", or try --quantization nf4-double"
        host = f" with {arguments.host_memory} in a host" if job.host_memory else ""
        fault = f"Nothing fits on {job.gpus} x {arguments.gpu_memory}{host}.{_shortfall(job, nearest)}"
        sys.exit(f"oslo: {fault} {advice}. Or {others}.")


def _shortfall(job: Workload, nearest: "Estimate | None") -> str:
    if nearest is None:
        return ""
    choice, total = nearest.choice, nearest.memory.total
    context = f" with {choice.context} context ranks" if choice.context > 1 else ""
    sizes = f"{choice.tensor} x {choice.pipeline} x {choice.data}{context}"
    return (
        f" The nearest layout, tensor x pipeline x data = {sizes}, takes {total / 1e9:.1f} GB, which is "
        f"{(total - job.room) / 1e9:.2f} GB more than {USABLE:.0%} of a GPU."
    )


def _described(job: Workload, found: "Estimate", least_seconds: float, bucket: int) -> dict[str, Any]:
    traffic = found.traffic
    return {
        **asdict(found.choice),
        "memory": asdict(found.memory) | {"total": found.memory.total},
        "traffic": {
            "within_nodes": round(traffic.total - traffic.between_nodes),
            "between_nodes": round(traffic.between_nodes),
        },
        "host_memory": found.host_bytes,
        "bubble": found.bubble,
        "relative_time": found.seconds / least_seconds,
        "config": found.choice.settings(job, bucket),
        "command": found.choice.command(job, bucket),
    }


def _sharding(layout: dict[str, Any]) -> str:
    if layout["fsdp"]:
        return "FSDP2"
    return f"ZeRO-{layout['zero']}" if layout["zero"] else "-"


def _options(layout: dict[str, Any]) -> str:
    names = {
        layout["schedule"]: layout["schedule"] != "1f1b",
        "sequence": layout["sequence"],
        "checkpointing": layout["checkpointing"] and not layout["offloads_activations"],
        "offload-activations": layout["offloads_activations"],
        "tiles": layout["tile_size"],
        "offload-state": layout["offloads_state"],
    }
    return ",".join(name for name, is_on in names.items() if is_on) or "-"


def _print_table(job: Workload, parameters: int, layouts: list[dict[str, Any]], top: int, unexamined: int) -> None:
    work = f"{job.rows} x {job.seq_len} tokens {'on each replica' if job.mode == 'inference' else 'a step'}"
    if job.completion_len:
        work += f", {job.completion_len} of each row sampled"
    if job.image_tokens:
        work += f", {job.image_tokens} of each row from images"
    kind = ", ".join(
        filter(
            None,
            (
                job.mode,
                "lora" if job.lora_targets else None,
                job.quantization,
                job.precision,
                "packed" if job.packing else None,
            ),
        )
    )
    print(f"{job.model}: {parameters / 1e9:.2f}B parameters, {kind}, {work}.")
    rest = f" --exhaustive examines {unexamined} more, which look slower." if unexamined else ""
    print(f"Layouts that fit in {USABLE:.0%} of {job.gpus} x {job.gpu_memory / 1e9:g} GB: {len(layouts)}.{rest}\n")
    shown = layouts[:top]
    further = [axis for axis in ("context", "expert") if any(one[axis] > 1 for one in shown)]
    axes = ["tensor", "pipeline", "data", *further]
    heads = ["#", *axes, "sharding", "micro-batch", "options", *layouts[0]["memory"], "host"]
    table = [[*heads, "within", "between", "bubble", "time"]]
    for number, one in enumerate(shown, 1):
        cells = [number, *(one[axis] for axis in axes), _sharding(one), one["micro_batch"], _options(one)]
        cells += [f"{size / 1e9:.1f}" for size in (*one["memory"].values(), one["host_memory"])]
        cells += [f"{size / 1e9:.3f}" if size < 1e8 else f"{size / 1e9:.1f}" for size in one["traffic"].values()]
        table.append([*map(str, cells), f"{one['bubble']:.0%}", f"{one['relative_time']:.2f}x"])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print(*map(str.rjust, row, widths))
    print("\nMemory is the fullest GPU's, in GB, and host is what that GPU offloads.")
    print("Within and between machines is what the busiest sends in a step, in GB.")
    print("Time is a rough guess, for putting them in order. To run the first (--json has them all):\n")
    print(layouts[0]["command"])
