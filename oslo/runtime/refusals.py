"""What a sharded model refuses in a call and in `generate`. Every rank raises, before any of them computes."""

from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS

from oslo.call_context import Batch
from oslo.fusion.fuse import refuse_late_patch
from oslo.parallel.data.detect import check_composed
from oslo.parallel.tensor.divisible import check_still_divisible
from oslo.runtime import batch as batches
from oslo.runtime import images
from oslo.runtime.losses.tasks import Task, task_of
from oslo.runtime.state import ParallelModel, Placement

# The fields of transformers' `GenerationConfig` that oslo knows. Any other must be left unset.
HONOURED = """
    max_length max_new_tokens min_length min_new_tokens early_stopping max_time stop_strings
    do_sample num_beams length_penalty num_return_sequences
    use_cache cache_implementation cache_config max_cache_len prefill_chunk_size compile_config disable_compile
    temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff
    repetition_penalty encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids sequence_bias suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id
    renormalize_logits remove_invalid_values exponential_decay_length_penalty
    token_healing guidance_scale watermarking_config
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    pad_token_id bos_token_id eos_token_id decoder_start_token_id
    is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
    assistant_ensemble_weight transformers_version
""".split()  # noqa: SIM905
# The values with which the others ask for nothing, besides None. Checkpoints often spell them out.
_NEUTRAL = {"use_mtp": False, "low_memory": False, "penalty_alpha": 0, "diversity_penalty": 0, "num_beam_groups": 1}

# Not "quantized", whose groups would be others on a rank's heads, nor "paged", whose ranks would each schedule alone.
_CACHES = ("dynamic", "offloaded", *ALL_STATIC_CACHE_IMPLEMENTATIONS)
# With these, the number of calls of the model depends on the prompt, or on when a row ends.
_CALL_UNEVENLY = ("guidance_scale", "prefill_chunk_size", "token_healing", "assistant_early_exit")


@torch.compiler.disable
def fault_in_modules(model: ParallelModel) -> Exception | None:
    """What has been done to this rank's modules since they were sharded, if it would change the results."""
    try:
        _check_modules(model, model._placed())
    except (ValueError, RuntimeError) as error:
        return error
    return None


def _check_modules(model: ParallelModel, placement: Placement) -> None:
    refuse_late_patch(model._replaced_classes)
    stage = placement.stage
    if stage is not None and task_of(model) is None:
        raise ValueError(
            f"{type(model).__name__}'s forward was patched after the model was sharded, so oslo cannot tell how to add "
            "up its loss over micro-batches. Remove the patch, and pass a loss_fn."
        )
    in_blocks = set(stage.blocks.modules()) if stage is not None and stage.schedule == "1f1b" else set()
    for path, module in model.named_modules():
        check_composed(module, placement.mesh, may_be_composed=stage is None or module in in_blocks)
        check_still_divisible(path, module)


def check_options(model: ParallelModel, batch: Batch, trains_stages: bool, returns_micro_batches: bool) -> None:
    """Raises if the call asks for something that the layout cannot give."""
    placement = model._placed()
    splits_tokens = placement.splits_tokens and model.training and torch.is_grad_enabled()
    unavailable = ["output_attentions"]
    if placement.stage or splits_tokens:
        unavailable.append("output_hidden_states")
    for name in unavailable:
        argument = batch.get(name)
        is_asked_for = getattr(model.config, name) if argument is None else argument is not False
        if is_asked_for:
            raise ValueError(f"{name} is not available at this layout: no rank has them all. Leave it out.")
    images.check(model, batch, splits_tokens)
    if trains_stages and batches.has_cache(batch):
        raise ValueError("With pipeline stages, a training call cannot take a cache. Leave it out.")
    if returns_micro_batches and placement.stage and placement.stage.schedule != "1f1b":
        raise ValueError(
            f"The {placement.stage.schedule} schedule runs forward and backward passes together, so it cannot "
            "return micro-batches. Train with oslo.forward_backward(model, **batch), or evaluate under no_grad()."
        )


def check_batch(model: ParallelModel, task: Task, batch: Batch, has_own_loss: bool) -> None:
    """Raises if the labels do not match the rows, or an index is out of range."""
    rows = len(batches.main_input(batch))
    for name in task.labels:
        if (labels := batch.get(name)) is not None and labels.shape[:1] != (rows,):
            raise ValueError(f"{name} has the shape {tuple(labels.shape)}, but the batch has {rows} rows.")
    task.infer_problem_type(batch, model.config)
    classes = {} if has_own_loss else task.classes(batch, model.config)
    batches.check_indices(batch, model._placed().vocab_size, classes)


def _settings(model: ParallelModel, arguments: Batch) -> dict[str, Any]:
    """The fields that are set: by the arguments, or else by the given config, or else by the model's.

    A checkpoint's config may have entries that are no fields, which transformers does not read.
    """
    given = arguments.get("generation_config")
    configs = [model.generation_config] if given is None else [given, model.generation_config]
    defaults: dict[str, Any] = {}
    for cls in {GenerationConfig, *map(type, configs)}:
        defaults |= vars(cls())
    settings = {}
    for name, default in defaults.items():
        stored = (value for config in configs if (value := getattr(config, name, None)) is not None)
        value = arguments[name] if name in arguments else next(stored, None)
        if value is not None and not name.startswith("_") and value != _NEUTRAL.get(name, default):
            settings[name] = value
    if settings.get("guidance_scale") == 1:
        del settings["guidance_scale"]
    return settings


def check_generation(model: ParallelModel, arguments: Batch, replicas_move_together: bool) -> None:
    """Raises if `generate` could give other tokens than in one process.

    Args:
        arguments: those of `generate`, by name.
        replicas_move_together: whether all the replicas take part in each call of the model, as under FSDP2.
    """
    settings = _settings(model, arguments)
    for name in settings:
        if name not in HONOURED:
            raise ValueError(f"generate does not take {name} at this layout. Pass {name}=None, or use one process.")
        if replicas_move_together and name in _CALL_UNEVENLY:
            raise ValueError(
                f"With {name}, replicas would call the model unequally often, but these share their weights or their "
                f"experts. Pass {name}=None, or use tensor ranks or stages."
            )

    placement = model._placed()
    cache = settings.get("cache_implementation", "dynamic")
    if cache not in _CACHES:
        raise ValueError(f'generate does not take cache_implementation="{cache}" at this layout. Leave it out.')
    is_static = cache in ALL_STATIC_CACHE_IMPLEMENTATIONS and cache != "hybrid"  # which `generate` ignores
    if is_static and "prefill_chunk_size" in settings and placement.mesh.model.size > 1:
        raise ValueError(
            "With prefill_chunk_size, transformers makes a static cache for the whole model's heads and blocks. Leave "
            "that or cache_implementation out."
        )
    stage = placement.stage
    early_exit = settings.get("assistant_early_exit")
    if stage is not None and early_exit is not None and early_exit <= stage.chunks[-1].start:
        raise ValueError(
            f"assistant_early_exit={early_exit} stops before the stage that has the head. Use at least "
            f"{stage.chunks[-1].start + 1}, an assistant_model, or tensor_parallel_size in place of stages."
        )
