"""The adapters whose answer on a parallel model would not be stock peft's."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from typing import NoReturn

from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig, PeftType, TaskType
from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
from peft.utils import CONFIG_NAME, ModulesToSaveWrapper

from oslo.adapters.known_options import METHODS, NARROWER_OPTIONS, SHARED_OPTIONS, STARTS, Support
from oslo.adapters.lora import can_shard
from oslo.adapters.outline import PLAIN_STARTS, Outline, start_of
from oslo.compat.fields import changed_fields
from oslo.compat.linear import is_linear
from oslo.parallel.activations.tiles import Tiled
from oslo.runtime.state import ParallelModel, Placement


def check_config(config: PeftConfig, placement: Placement) -> None:
    """Refuses a method or an option that known_options.py does not have for this layout."""
    kind = PeftType(config.peft_type).value
    method = METHODS.get(kind)
    _require(f"{kind} adapters", None if method is None else method.support, placement)
    assert method is not None
    known = f"{SHARED_OPTIONS} {method.options}".split()
    for name in changed_fields(config):
        _require(name, NARROWER_OPTIONS.get(name, Support.ANY_LAYOUT) if name in known else None, placement)

    start = start_of(config)
    kind_of_start = "pissa" if str(start).startswith("pissa_niter_") else start
    _require(f"init_lora_weights={start!r}", STARTS.get(kind_of_start), placement)
    if placement.stage and config.is_prompt_learning and config.task_type != TaskType.CAUSAL_LM:
        _refuse(f"virtual tokens for {config.task_type} over stages", "Use tensor_parallel_size, or LoRA.")


def _require(what: str, support: Support | None, placement: Placement) -> None:
    if support is None:
        _refuse(what, "oslo does not know that it gives peft's answer. Leave it out, or load with from_pretrained.")
    is_too_sharded = support is not Support.ANY_LAYOUT and placement.is_sharded
    if is_too_sharded or (support is Support.REPLICAS_WITHOUT_FSDP and placement.units is not None):
        _refuse(what, support.value)


def check_stored_config(folder: str) -> None:
    """peft would drop the options that its later releases have saved, and go on."""
    path = Path(folder, CONFIG_NAME)
    stored = json.loads(path.read_bytes())
    config_class = PEFT_TYPE_TO_CONFIG_MAPPING.get(stored.get("peft_type"))
    if config_class is None:
        raise ValueError(f"{path} has the peft_type {stored.get('peft_type')!r}, which this peft lacks.")
    fields = {field.name for field in dataclasses.fields(config_class)}
    if unknown := [name for name, value in stored.items() if value and name not in fields]:
        raise ValueError(
            f"{path} sets {', '.join(unknown)}, which this peft does not know. If the adapter does not need that, "
            "remove it from the file."
        )


def check_layers(outline: Outline, model: ParallelModel) -> None:
    placement = model._placed()
    if placement.is_sharded and (obstacle := next(_obstacles(outline, placement), None)):
        _refuse(obstacle, "Leave that out of the adapter's config.")
    if outline.added_buffers:
        _refuse(f"an adapter with a buffer, such as {outline.added_buffers[0]}", "oslo saves and loads only weights.")
    is_alora = getattr(outline.config, "alora_invocation_tokens", None)
    if is_alora and any(isinstance(module, Tiled) for module in model.modules()):
        _refuse("alora_invocation_tokens, which needs whole rows", "Leave mlp_tile_size out.")


def check_quantized(outline: Outline, config: PeftConfig, quantized: Set[str], loaded: Iterable[str] = ()) -> None:
    """Refuses an adapter that would change a quantized weight.

    Args:
        quantized: the names of such weights in the base.
        loaded: the names, in the adapted model, of the tensors in a saved adapter.
    """
    if quantized and start_of(config) not in PLAIN_STARTS:
        raise ValueError(
            f'A quantized model cannot take init_lora_weights={start_of(config)!r}. Use True or "gaussian".'
        )
    if quantized and getattr(config, "kasa_config", None):
        raise ValueError("A quantized model cannot take kasa_config, which changes the base's weights. Leave it out.")
    for key in (*outline.stored, *loaded):
        name = key.removeprefix("base_model.model.").replace(f".modules_to_save.{outline.name}.", ".")
        if (name := name.replace(".base_layer.", ".")) in quantized:
            raise ValueError(
                f"The adapter replaces {name}, which is quantized. Add its layer, and the head, to the "
                "llm_int8_skip_modules of quantization_config."
            )


def _obstacles(outline: Outline, placement: Placement) -> Iterator[str]:
    config = outline.config
    has_slices = placement.mesh.tensor.size > 1
    if has_slices and getattr(config, "lora_bias", False):
        yield "lora_bias over tensor ranks"
    for path, module in outline.whole.named_modules():
        if isinstance(module, ParamWrapper):
            if not can_shard(module):
                yield f"target_parameters on {path}.{module.parameter_name}, which is no stack of experts or router"
        elif isinstance(module, LoraLayer) and not (isinstance(module, Linear) and is_linear(module.base_layer)):
            yield f"LoRA on {path}, which is not a linear layer"
        elif isinstance(module, LoraLayer) and module.lora_variant and has_slices:
            yield "DoRA or another variant of LoRA over tensor ranks"
        elif isinstance(module, ModulesToSaveWrapper) and has_slices and any(map(str.isdecimal, path.split("."))):
            yield f"modules_to_save inside a block ({path}) over tensor ranks"


def _refuse(what: str, advice: str) -> NoReturn:
    raise ValueError(f"This parallel model cannot take {what}. {advice}")
