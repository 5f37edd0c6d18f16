"""Refuses the adapters whose answer on a parallel model would not be stock peft's.

The tables have the methods and options that oslo knows, and the layouts at which each gives that answer. A method that
is not there is refused, and so is any other option that does not have its default.
"""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Set
from enum import Enum
from pathlib import Path
from typing import NamedTuple, NoReturn

from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig, PeftType, TaskType
from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
from peft.utils import CONFIG_NAME, ModulesToSaveWrapper

from oslo.adapters.lora import can_shard
from oslo.adapters.outline import PLAIN_STARTS, Outline, start_of
from oslo.compat.fields import changed_fields
from oslo.compat.linear import is_linear
from oslo.parallel.activations.tiles import Tiled
from oslo.runtime.state import ParallelModel, Placement


class Support(Enum):
    """Where something works. The value is the way out at other layouts."""

    ANY_LAYOUT = ""
    REPLICAS = "Use replicas alone, with or without fsdp=True."
    REPLICAS_WITHOUT_FSDP = "Use replicas alone, without fsdp=True."


class Method(NamedTuple):
    support: Support
    options: str = ""  # besides those in `SHARED_OPTIONS`


SHARED_OPTIONS = """
    peft_type task_type auto_mapping peft_version base_model_name_or_path revision inference_mode
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias fan_in_fan_out
    r rank_pattern alpha_pattern init_weights
"""
_PROMPT = "num_virtual_tokens token_dim num_transformer_submodules num_attention_heads num_layers"
_LORA = """
    lora_alpha lora_dropout use_rslora init_lora_weights lora_bias target_parameters runtime_config
    use_dora use_bdlora kasa_config use_qalora qalora_group_size alora_invocation_tokens
    trainable_token_indices layer_replication ensure_weight_tying
    loftq_config eva_config corda_config astra_config lora_ga_config
"""
_CAYLEY = "use_cayley_neumann num_cayley_neumann_terms"
_LYCORIS = "alpha rank_dropout module_dropout use_effective_conv2d"

# By `peft_type`.
METHODS = {
    "LORA": Method(Support.ANY_LAYOUT, _LORA),
    "P_TUNING": Method(
        Support.ANY_LAYOUT,
        f"{_PROMPT} encoder_reparameterization_type encoder_hidden_size encoder_num_layers encoder_dropout",
    ),
    "PROMPT_TUNING": Method(
        Support.ANY_LAYOUT,
        f"{_PROMPT} prompt_tuning_init prompt_tuning_init_text tokenizer_name_or_path tokenizer_kwargs",
    ),
    "ADAPTION_PROMPT": Method(Support.REPLICAS, "adapter_len adapter_layers"),
    "BEFT": Method(Support.REPLICAS),
    "BOFT": Method(Support.REPLICAS, "boft_block_size boft_block_num boft_n_butterfly_factor boft_dropout"),
    "C3A": Method(Support.REPLICAS, "block_size block_size_pattern"),
    "CARTRIDGE": Method(Support.REPLICAS, f"{_PROMPT} num_frozen_tokens"),
    "DEFT": Method(Support.REPLICAS, "decomposition_method init_scale alpha para deft_dropout"),
    "FOURIERFT": Method(Support.REPLICAS, "n_frequency n_frequency_pattern scaling random_loc_seed"),
    "GLORA": Method(Support.REPLICAS, "config_A_B config_C config_D_E"),
    "GRALORA": Method(Support.REPLICAS, "hybrid_r alpha gralora_dropout gralora_k"),
    "HIRA": Method(Support.REPLICAS, "hira_dropout"),
    "HRA": Method(Support.REPLICAS, "apply_GS"),
    "IA3": Method(Support.REPLICAS, "feedforward_modules init_ia3_weights"),
    "LILY": Method(Support.REPLICAS, "stride_A num_B scaling"),
    "LN_TUNING": Method(Support.REPLICAS),
    "LOHA": Method(Support.REPLICAS, _LYCORIS),
    "LOKR": Method(Support.REPLICAS, f"{_LYCORIS} decompose_both decompose_factor rank_dropout_scale"),
    "MISS": Method(Support.REPLICAS, "miss_dropout mini_r"),
    "OFT": Method(Support.REPLICAS, f"{_CAYLEY} oft_block_size module_dropout coft eps block_share"),
    "PEANUT": Method(Support.REPLICAS, "depth act_fn scaling"),
    "PREFIX_TUNING": Method(Support.REPLICAS, f"{_PROMPT} encoder_hidden_size prefix_projection"),
    "PSOFT": Method(
        Support.REPLICAS,
        f"""{_CAYLEY} cayley_neumann_eps psoft_alpha psoft_dropout ab_svd_init psoft_svd psoft_svd_lowrank_niter
        random_seed psoft_orth psoft_mag_a psoft_mag_b""",
    ),
    "ROAD": Method(Support.REPLICAS, "variant group_size"),
    "TRAINABLE_TOKENS": Method(Support.REPLICAS, "token_indices"),
    "UNILORA": Method(Support.REPLICAS, "proj_seed theta_d_length unilora_dropout init_theta_d_bound"),
    "VBLORA": Method(
        Support.REPLICAS, "num_vectors vector_length topk vblora_dropout init_vector_bank_bound init_logits_std"
    ),
    "WAVEFT": Method(
        Support.REPLICAS,
        "n_frequency n_frequency_pattern scaling wavelet_family use_idwt random_loc_seed proportional_parameters",
    ),
    # These two read their weights, or their gradients, outside the layers' calls.
    "ADALORA": Method(
        Support.REPLICAS_WITHOUT_FSDP,
        f"{_LORA} target_r init_r tinit tfinal deltaT beta1 beta2 orth_reg_weight total_step",
    ),
    "OSF": Method(Support.REPLICAS_WITHOUT_FSDP, "effective_rank target_svd_config"),
}

# The options that work at fewer layouts than their method. `check_layers` has those that depend on the layers.
NARROWER_OPTIONS = {
    "alora_invocation_tokens": Support.REPLICAS,  # its layers count each token's place in the whole batch
    "trainable_token_indices": Support.REPLICAS,
    "ensure_weight_tying": Support.REPLICAS,
    "layer_replication": Support.REPLICAS_WITHOUT_FSDP,
    "coft": Support.REPLICAS_WITHOUT_FSDP,  # it changes its weights during the forward pass
}

# The values of LoRA's `init_lora_weights`. "pissa" also stands for "pissa_niter_N".
STARTS: dict[bool | str, Support] = {
    **dict.fromkeys(PLAIN_STARTS, Support.ANY_LAYOUT),
    **dict.fromkeys(("pissa", "olora", "orthogonal", "mica", "nora", "loftq"), Support.REPLICAS),
    **dict.fromkeys(("eva", "corda", "astra", "lora_ga"), Support.REPLICAS_WITHOUT_FSDP),  # which measure the model
}


def check_config(config: PeftConfig, placement: Placement) -> None:
    """Refuses a method or an option that the tables do not have for this layout."""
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
