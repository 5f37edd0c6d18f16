"""The arguments with which one of TRL's own scripts runs as it was planned, under `oslo run`."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oslo.planning.job import Choice, Workload

SCRIPTS = {
    "sft": "trl.scripts.sft",
    "dpo": "trl.scripts.dpo",
    "grpo": "trl.scripts.grpo",
    "distill": "trl.scripts.distillation",
}


def script_settings(job: "Workload", choice: "Choice", bucket: int) -> dict[str, Any]:
    """By the names of the script's flags."""
    is_16_bit = job.precision == "bf16"
    rows = job.rows // choice.data if choice.pipeline > 1 else choice.micro_batch  # in one call of the model
    values: dict[str, Any] = {"model_name_or_path": job.model}
    values |= {"model_revision": job.revision} if job.revision else {}
    values |= {
        "dtype": "bfloat16" if is_16_bit and job.tuning == "lora" else "float32",
        "bf16": is_16_bit,
        "per_device_train_batch_size": rows // job.rows_per_record,
        "gradient_accumulation_steps": job.rows // choice.data // rows,
        "activation_checkpointing": choice.checkpointing,
    }
    if choice.fsdp:  # the script's own setting has FSDP2 gather in its precision
        values["fsdp"] = True
    if choice.zero is not None:
        zero = {"stage": choice.zero, "reduce_bucket_size": bucket}
        values["deepspeed"] = {"zero_optimization": zero, "bf16": {"enabled": is_16_bit}, "gradient_clipping": "auto"}
    return values | _of_adapter(job) | _of_method(job)


def _of_adapter(job: "Workload") -> dict[str, Any]:
    if job.tuning != "lora":
        return {}
    values: dict[str, Any] = {"use_peft": True, "lora_target_modules": list(job.lora_targets), "lora_dropout": 0}
    if job.quantization == "int8":
        values["load_in_8bit"] = True
    elif job.quantization:
        kind, _, double = job.quantization.partition("-")
        values |= {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "use_bnb_nested_quant": bool(double)}
    return values


def _of_method(job: "Workload") -> dict[str, Any]:
    if job.mode in ("sft", "dpo"):
        return {"max_length": job.seq_len} | ({"packing": True} if job.packing else {})
    values: dict[str, Any] = {"max_completion_length": job.completion_len}
    if job.mode == "grpo":
        return values | {"num_generations": job.num_generations, "beta": job.beta}

    from oslo.quantization.config import with_quantization

    dtype = "bfloat16" if job.precision == "bf16" else "float32"
    loading = with_quantization({"dtype": dtype}, job.teacher_quantization, dtype)
    return values | {"teacher_model_name_or_path": job.teacher, "teacher_model_init_kwargs": loading}


def script_words(job: "Workload", choice: "Choice", bucket: int) -> list[str]:
    """What follows `oslo run` and its own flags. Words in capitals are for the user to replace."""
    words = ["-m", SCRIPTS[job.mode], "--dataset_name", "DATASET", "--output_dir", "FOLDER"]
    words += ["--reward_funcs", "FUNCTION"] if job.mode == "grpo" else []
    for name, value in script_settings(job, choice, bucket).items():
        words.append(f"--{name}")
        if isinstance(value, list):
            words += value
        elif name != "fsdp":  # which takes no value
            words.append(value if isinstance(value, str) else json.dumps(value))
    return words
