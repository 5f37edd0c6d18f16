"""The arguments and optimizers that cannot work with a parallel model. Every rank raises, before any of them waits."""

import os
from collections.abc import Container
from pathlib import Path

import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import parse_flag_from_env
from torch import nn
from torch.optim import Optimizer
from transformers import TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from oslo.compat.fields import changed_fields, declaring_class
from oslo.distributed.mesh import Mesh
from oslo.integrations.checkpoints import RECORD_FILE
from oslo.optim.slices import Reach, check_optimizer, held_reach
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.engine import mesh_of

_USE_LAYOUT = "Give the layout to from_pretrained_with_parallel"
_USE_FUSE = "Call model.fuse()"

# For each argument that is refused whenever it is set: the reason, and the way out.
_ARGUMENTS = {
    "parallelism_config": ("the model has a layout already", _USE_LAYOUT),
    "torch_compile": ("the exchanges between ranks cannot be traced", _USE_FUSE),
    "use_liger_kernel": ("Liger would replace the sharded layers' code", _USE_FUSE),
    "auto_find_batch_size": ("only some ranks would run out of memory and retry", "Set the batch size"),
    "enable_jit_checkpoint": ("the ranks would begin to save at different steps", "Set save_steps"),
    "save_on_each_node": ("the ranks write a checkpoint together", "Use an output_dir that all machines share"),
    "debug": ("its checks would stop only some ranks", "Debug in one process"),
}
# The same, for what `accelerate launch` asks for through the environment.
_VARIABLES = {
    "ACCELERATE_USE_DEEPSPEED": ("accelerate cannot tell DeepSpeed the layout", "Use the argument deepspeed"),
    "ACCELERATE_USE_FSDP": ("accelerate would shard over ranks that hold different weights", "Use fsdp=True"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": _ARGUMENTS["parallelism_config"],
    "ACCELERATE_USE_MEGATRON_LM": _ARGUMENTS["parallelism_config"],
}
# Each element's update depends on that element's gradient and state alone, so these are right on slices.
ELEMENTWISE = frozenset(
    {
        *("adamw_torch", "adamw_torch_fused", "adamw_anyprecision", "paged_adamw_32bit"),
        *("lion_32bit", "paged_lion_32bit"),
        *("sgd", "adagrad", "rmsprop", "rmsprop_bnb", "rmsprop_bnb_32bit"),
        *("schedule_free_adamw", "schedule_free_radam", "schedule_free_sgd"),
    }
)
# These keep statistics of a whole tensor, of its rows or of blocks of it, or state with a shape of its own.
PER_TENSOR = frozenset(
    {
        *("adafactor", "stable_adamw", "ademamix", "paged_ademamix_32bit"),
        *("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "ademamix_8bit", "paged_ademamix_8bit"),
        *("lion_8bit", "paged_lion_8bit", "rmsprop_bnb_8bit"),
    }
)
_LIBRARIES = ("transformers", "trl")  # the fields of anyone else's subclass are read by that person's own code
_SAMPLING = """
    model_init_kwargs trust_remote_code disable_dropout max_completion_length ds3_gather_for_generation shuffle_dataset
    pad_to_multiple_of temperature top_p top_k min_p generation_kwargs chat_template_kwargs repetition_penalty
    cache_implementation use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_structured_outputs_regex
    vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port
    vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size beta log_completions
    num_completions_to_print log_unique_prompts
"""
_ROLLOUTS = f"""
    {_SAMPLING} router_aux_loss_coef num_generations num_generations_eval generation_batch_size steps_per_generation
    num_iterations epsilon epsilon_high reward_weights mask_truncated_completions sync_ref_model ref_model_mixup_alpha
    ref_model_sync_steps log_multimodal use_transformers_continuous_batching transformers_continuous_batching_config
    use_transformers_paged
"""
# By the class that declares them. Each is honoured, only refines a refused one, or is refused by name below.
KNOWN = {
    "TrainingArguments": """
        output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type
        lr_scheduler_kwargs warmup_steps optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon
        optim_target_modules gradient_accumulation_steps average_tokens_across_devices max_grad_norm
        label_smoothing_factor bf16 fp16 bf16_full_eval fp16_full_eval tf32 activation_checkpointing
        activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs torch_compile
        torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config use_cache neftune_noise_alpha
        torch_empty_cache_steps auto_find_batch_size logging_strategy logging_steps logging_first_step log_on_each_node
        logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica disable_tqdm report_to run_name
        project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay
        per_device_eval_batch_size prediction_loss_only eval_on_start eval_do_concat_batches eval_use_gather_object
        eval_accumulation_steps include_for_metrics batch_eval_metrics save_only_model save_strategy save_steps
        save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id
        hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better
        ignore_data_skip restore_callback_states_from_checkpoint full_determinism seed data_seed use_cpu
        accelerator_config parallelism_config dataloader_drop_last dataloader_num_workers dataloader_pin_memory
        dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
        remove_unused_columns label_names train_sampling_strategy length_column_name ddp_find_unused_parameters
        ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config deepspeed
        debug skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint local_rank
    """,
    "AcceleratorConfig": """
        split_batches dispatch_batches even_batches use_seedable_sampler non_blocking gradient_accumulation_kwargs
        use_configured_state
    """,
    "Seq2SeqTrainingArguments": """
        sortish_sampler predict_with_generate generation_max_length generation_num_beams generation_config
    """,
    "SFTConfig": """
        model_init_kwargs trust_remote_code router_aux_loss_coef chat_template_path dataset_text_field dataset_kwargs
        dataset_num_proc eos_token max_length truncation_mode shuffle_dataset packing packing_strategy padding_free
        pad_to_multiple_of eval_packing completion_only_loss assistant_only_loss loss_type activation_offloading
        pad_token
    """,
    "DPOConfig": """
        model_init_kwargs trust_remote_code router_aux_loss_coef disable_dropout dataset_num_proc max_length
        truncation_mode padding_free pad_to_multiple_of precompute_ref_log_probs precompute_ref_batch_size loss_type
        loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef label_smoothing beta use_weighting discopop_tau
        activation_offloading sync_ref_model ref_model_mixup_alpha ref_model_sync_steps pad_token
    """,
    "GRPOConfig": f"""
        {_ROLLOUTS} cast_lm_head_to_fp32 delta sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos
        vespo_k_neg vespo_lambda_neg importance_sampling_level multi_objective_aggregation scale_rewards loss_type
        top_entropy_quantile entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta
        entropy_target max_tool_calling_iterations vllm_importance_sampling_correction vllm_importance_sampling_mode
        vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min off_policy_mask_threshold
        use_bias_correction_kl log_completions_hub_repo vllm_importance_sampling_cap
    """,
    "RLOOConfig": f"""
        {_ROLLOUTS} normalize_advantages reward_clip_range
    """,
    "DistillationConfig": f"""
        {_SAMPLING} teacher_model_name_or_path teacher_model_revision teacher_model_init_kwargs
        max_tool_calling_iterations
    """,
    "KTOConfig": """
        model_init_kwargs trust_remote_code router_aux_loss_coef disable_dropout dataset_num_proc max_length
        pad_to_multiple_of precompute_ref_log_probs precompute_ref_batch_size loss_type beta desirable_weight
        undesirable_weight activation_offloading sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
    """,
    "RewardConfig": """
        model_init_kwargs trust_remote_code chat_template_path disable_dropout dataset_num_proc eos_token max_length
        pad_to_multiple_of center_rewards_coefficient activation_offloading pad_token
    """,
}


def _refusal(what: str, reason: str, way_out: str) -> ValueError:
    return ValueError(f"{what} does not work with this parallel model: {reason}. {way_out}, and leave it out.")


def check_arguments(args: TrainingArguments, model: nn.Module) -> None:
    for name, why in _ARGUMENTS.items():
        if getattr(args, name):
            raise _refusal(f"The argument {name}", *why)
    for name, why in _VARIABLES.items():
        if parse_flag_from_env(name):
            raise _refusal(f"{name}, which accelerate's config sets,", *why)
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise _refusal("accelerate's dynamo_backend", *_ARGUMENTS["torch_compile"])
    if args.mixed_precision == "fp8":
        raise _refusal("fp8", "accelerate would replace the sharded layers", "Set bf16=True")
    if getattr(args.accelerator_config, "dispatch_batches", None):
        raise _refusal("dispatch_batches", "it gives every rank different rows", "Let each rank read the data")
    if not args.dataloader_in_order and args.dataloader_num_workers > 1:
        raise _refusal("dataloader_in_order=False", "the ranks would get different batches", "Keep the order")

    for name in ("bf16_full_eval", "fp16_full_eval"):
        if getattr(args, name) and engine_of(model).partitions_weights:
            raise _refusal(f"The argument {name}", "FSDP2's weights cannot be cast", "Load the model in that dtype")
    for name in ("ddp_find_unused_parameters", "ddp_static_graph"):
        if getattr(args, name) and mesh_of(model).pipeline.size > 1 and mesh_of(model).gradient.size > 1:
            raise _refusal(f"The argument {name}", "a step of a pipeline has many graphs", "Freeze unused weights")
    _check_optimizer_name(getattr(args.optim, "value", args.optim), model)


def check_processes(args: TrainingArguments, mesh: Mesh) -> None:
    """accelerate learns of the processes from the environment, and oslo from the process group."""
    if args.world_size != mesh.world.size:
        raise ValueError(
            f"The model spans {mesh.world.size} processes, but accelerate sees {args.world_size}. Launch with "
            "torchrun, or set RANK, LOCAL_RANK and WORLD_SIZE before making the TrainingArguments."
        )
    if args.ddp_backend is not None and args.ddp_backend not in dist.get_backend_config():
        reason = f"its process groups use {dist.get_backend_config()}"
        raise _refusal(f'ddp_backend="{args.ddp_backend}"', reason, "Call init_process_group before loading the model")
    if args.device.type != mesh.device.type:
        raise ValueError(
            f"The model is on {mesh.device}, but the TrainingArguments ask for {args.device}. Leave use_cpu out, or "
            'set CUDA_VISIBLE_DEVICES="" to run on CPUs.'
        )


def check_forward(model: nn.Module) -> None:
    """TRL's trainers replace `forward` with one that passes by the stages, and takes a slice for the whole head."""
    forward = getattr(vars(model).get("forward"), "__func__", None)
    is_trls = getattr(forward, "__globals__", {}).get("__name__", "").startswith("trl.")
    if is_trls and (model._is_sharded or engine_of(model).partitions_weights):
        raise ValueError(
            "TRL's language-model head does not work on a sharded model. Derive the trainer from one in oslo.trl, or "
            "put oslo.trl.TrlMixin directly before TRL's class among its bases."
        )


def check_plain_resume(checkpoint: str | bool, output_dir: str) -> None:
    """For a trainer whose model is not parallel."""
    folder = get_last_checkpoint(output_dir) if checkpoint is True and os.path.isdir(output_dir) else checkpoint
    if isinstance(folder, str | Path) and Path(folder, RECORD_FILE).is_file():
        raise ValueError(
            f"{folder} has the optimizer's state of a parallel model. To resume from it, load the model with "
            "from_pretrained_with_parallel, which also works in one process."
        )


def _check_optimizer_name(name: str, model: nn.Module) -> None:
    """Applies the rule of optim/slices.py to `TrainingArguments.optim`."""
    if name in PER_TENSOR and held_reach(model) == Reach.ELEMENT:
        raise ValueError(
            f'optim="{name}" needs whole tensors, and with tensor ranks or fsdp=True each rank holds slices. Use an '
            'element-wise optimizer such as "adamw_torch_fused", or only pipeline stages and replicas.'
        )
    if name not in ELEMENTWISE | PER_TENSOR:
        raise ValueError(
            f'optim="{name}" does not work with a parallel model. Use one such as "adamw_torch_fused"; '
            "docs/trainers.md lists them. For LOMO, use oslo.training.Trainer."
        )


def check_built_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    """For the optimizer that the trainer ends up with, which may be the user's own."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    if any(cls.__name__ in ("Lomo", "AdaLomo") for cls in type(optimizer).__mro__):  # oslo's, or lomo-optim's
        raise ValueError("LOMO stores no gradients for this trainer to clip and apply. Use oslo.training.Trainer.")
    check_optimizer(optimizer, model)


def check_known(args: TrainingArguments, also_known: Container[str] = ()) -> None:
    """Any field of transformers' or TRL's configs that is not in `KNOWN` must keep its default."""
    for options in (args, args.accelerator_config):
        for name in changed_fields(options):
            owner = declaring_class(type(options), name)
            is_known = name in KNOWN.get(owner.__name__, "").split() or name in also_known
            if not is_known and owner.__module__.partition(".")[0] in _LIBRARIES:
                raise ValueError(
                    f"oslo does not know {owner.__name__}'s {name}, which may mean something else with a parallel "
                    "model. Leave it out or, if you have checked it, list it in your trainer class's known_arguments."
                )
