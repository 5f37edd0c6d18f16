"""The methods and options of peft's that oslo knows, and the layouts at which each gives stock peft's answer.

A method that is not here is refused, and so is any other option that does not have its default.
"""

from enum import Enum
from typing import NamedTuple

from oslo.adapters.outline import PLAIN_STARTS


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

# The options that work at fewer layouts than their method. refusals.py has those that depend on the layers.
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
