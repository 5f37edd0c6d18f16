"""Each of oslo's uses of TRL's private API, so that a new version of TRL fails by name."""

import dataclasses
import dis
import inspect
import sys
from types import SimpleNamespace

import pytest
import trl

from oslo.compat import trl_private
from oslo.runtime.losses.scoring_head import TokenScoresOutput

ONLINE = (trl.GRPOTrainer, trl.RLOOTrainer, trl.DistillationTrainer)
USES = [
    pytest.param(cls, method, name, id=f"{cls.__name__}.{method} calls {name}")
    for cls, methods in trl_private.SUBSTITUTED.items()
    for method, names in methods.items()
    for name in names
]
# The leading parameters by which TRL calls what oslo substitutes, and oslo calls TRL.
PARAMETERS = {
    "add_fused_lm_head": ["model", "temperature", "cast_lm_head_to_fp32", "outputs"],
    "create_model_from_path": ["model_id", "architecture"],
    "gather": ["tensor"],
    "gather_object": ["object"],
    "get_peft_model": ["model", "peft_config"],
    "hash_module": ["module"],
    "pad": ["tensors", "padding_value", "padding_side", "pad_to_multiple_of"],
    "shuffle_sequence_dict": ["seq_dict"],
    "set_seed": ["seed", "device_specific"],
    "unwrap_model_for_generation": ["model", "accelerator"],
    "use_adapter": ["model", "adapter_name"],
}


def globals_read_by(function):
    instructions = dis.get_instructions(inspect.unwrap(function))
    return {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}


@pytest.mark.parametrize(("cls", "method", "name"), USES)
def test_a_substituted_name_is_a_global_of_that_method(cls, method, name):
    assert name in globals_read_by(getattr(cls, method))
    parameters = list(inspect.signature(vars(sys.modules[cls.__module__])[name]).parameters)
    assert parameters[: len(PARAMETERS[name])] == PARAMETERS[name]


@pytest.mark.parametrize("cls", trl_private.SUBSTITUTED, ids=lambda cls: cls.__name__)
def test_no_other_method_uses_those_names(cls):
    methods = {name: value for name, value in vars(cls).items() if inspect.isfunction(value)}
    uses = {(method, name) for method in methods for name in globals_read_by(methods[method]) & PARAMETERS.keys()}
    substituted = {(method, name) for method, names in trl_private.SUBSTITUTED[cls].items() for name in names}
    # The first ones are alike on every rank or only load a model from a name, and the last is only for vLLM.
    harmless = {("__init__", "set_seed"), ("__init__", "create_model_from_path"), ("_tool_call_loop", "gather_object")}
    harmless |= {("_generate_single_turn", "pad")}  # `generate` counts positions from each prompt's first token
    assert uses - substituted <= harmless


@pytest.mark.parametrize(
    ("caller", "method"),
    [
        (trl.DPOTrainer.__init__, "_precompute_ref_logps"),
        (trl.DPOTrainer._precompute_ref_logps, "is_main_process"),
        *((cls._generate, "_generate_single_turn") for cls in ONLINE),
        *((cls._generate_and_score_completions, "_generate") for cls in ONLINE),
        *((cls._generate_and_score_completions, "_calculate_rewards") for cls in ONLINE[:2]),
        *((cls._generate_and_score_completions, "_pending_metrics") for cls in ONLINE[:2]),
        *((cls._generate_and_score_completions, "_environment_pool") for cls in ONLINE[::2]),
        *((cls._generate, "_tool_call_loop") for cls in ONLINE[::2]),
        *((cls._tool_call_loop, "_generate_single_turn") for cls in ONLINE[::2]),
        *((cls._prepare_inputs, name) for cls in ONLINE[:2] for name in ("_buffered_inputs", "_step")),
        (trl.GRPOTrainer._compute_loss, "use_vllm"),
        (trl.RLOOConfig.__post_init__, "world_size"),
        (trl.GRPOTrainer._prepare_inputs, "_generate_and_score_completions"),
        (trl.GRPOTrainer._prepare_inputs, "per_device_train_batch_size"),
        (trl.GRPOTrainer._compute_loss, "_get_per_token_logps_and_entropies"),
        (trl.GRPOTrainer.compute_loss, "_compute_loss"),
        (trl.DPOTrainer.compute_loss, "_compute_loss"),
        (trl.DPOTrainer._compute_loss, "_metrics"),
        (trl.KTOTrainer.compute_loss, "_compute_loss"),
        (trl.KTOTrainer.__init__, "_prepare_dataset"),
        (trl.SFTTrainer.__base__.__init__, "_send_telemetry"),
        (trl.GRPOConfig.__post_init__, "world_size"),
    ],
    ids=lambda value: getattr(value, "__qualname__", value),
)
def test_what_oslo_overrides_is_still_used(caller, method):
    assert method in inspect.unwrap(caller).__code__.co_names


def test_the_fused_output_has_the_fields_of_oslos():
    ours, trls = (
        {field.name for field in dataclasses.fields(cls)} for cls in (TokenScoresOutput, trl_private.FusedOutput)
    )
    assert trls - ours == {"loss", "score_log_probs"}
    assert ours < trls


def test_substitutes_pass_decorators_and_reach_one_trainer_alone():
    module = sys.modules[trl.GRPOTrainer.__module__]
    original = module.gather
    trainer = object.__new__(trl_private.with_substitutes(trl.GRPOTrainer))
    vars(trainer).update(reward_funcs=[], reward_processing_classes=[], reward_func_names=[], environments=None)
    vars(trainer).update(state=None, substitutes={"gather": lambda rewards: "substituted"})
    trainer.accelerator = SimpleNamespace(device="cpu", is_main_process=False)
    assert trainer._calculate_rewards([{}], [], [], []) == "substituted"
    assert module.gather is original
