"""The adapters whose answer on a sharded model would not be stock peft's."""

from collections.abc import Iterable, Iterator, Set
from typing import Any

from peft import PeftType, TaskType
from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper

from oslo.adapters.outline import PLAIN_STARTS, Outline
from oslo.adapters.parameters import can_shard
from oslo.compat.linear import is_linear
from oslo.runtime.state import Placement

_TYPES = (PeftType.LORA, PeftType.P_TUNING, PeftType.PROMPT_TUNING)
_OPTIONS = ("ensure_weight_tying", "layer_replication", "trainable_token_indices")


def check_type(config: Any, placement: Placement) -> None:
    if not placement.is_sharded:
        return
    if config.peft_type not in _TYPES:
        _refuse(f"{config.peft_type.value} adapters", "Use LoRA, P-tuning or prompt tuning.")
    if placement.stage and config.is_prompt_learning and config.task_type != TaskType.CAUSAL_LM:
        _refuse(f"virtual tokens for {config.task_type} over stages", "Use tensor_parallel_size, or LoRA.")
    if getattr(config, "init_lora_weights", True) not in PLAIN_STARTS:
        _refuse(f"init_lora_weights={config.init_lora_weights!r}", 'Use True or "gaussian".')


def check_layers(outline: Outline, placement: Placement) -> None:
    if placement.is_sharded and (obstacle := next(_obstacles(outline, placement), None)):
        _refuse(obstacle, "Leave that out of the adapter's config.")


def check_quantized(outline: Outline, config: Any, quantized: Set[str], loaded: Iterable[str] = ()) -> None:
    """Refuses an adapter that would change a quantized weight.

    Args:
        quantized: the names of such weights in the base.
        loaded: the names, in the adapted model, of the tensors in a saved adapter.
    """
    if quantized and getattr(config, "init_lora_weights", True) not in PLAIN_STARTS:
        raise ValueError(
            f'A quantized model cannot take init_lora_weights={config.init_lora_weights!r}. Use True or "gaussian".'
        )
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
    yield from (option for option in _OPTIONS if getattr(config, option, None))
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


def _refuse(what: str, advice: str) -> None:
    raise ValueError(f"A sharded model cannot take {what}. {advice}")
