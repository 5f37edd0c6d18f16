"""Stages carry what blocks share besides the hidden states, and divide an encoder-decoder."""

import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

import oslo
from oslo.compat.transformers_private import build_on_meta
from oslo.parallel.pipeline.sharing import ArgumentSource, sharing_of
from oslo.verification.check import class_for
from oslo.verification.defaults import default_config
from tests.support import models
from tests.support.compare import assert_same, check, error_from, gradients, weights
from tests.support.engines import start_deepspeed
from tests.support.models import Layout

_TOKENS = {"vocab_size": models.VOCABULARY, "pad_token_id": models.PAD, "bos_token_id": 1, "eos_token_id": 2}
_GEMMA = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "global_head_dim": 8,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "sliding_window": 4,
    "num_kv_shared_layers": 4,
    "hidden_size_per_layer_input": 5,
    "vocab_size_per_layer_input": models.VOCABULARY,
    "final_logit_softcapping": 3.0,
    "rms_norm_eps": 0.1,  # or its many norms of few features magnify rounding
}
_GLM = {
    "hidden_size": 24,
    "intermediate_size": 36,
    "first_k_dense_replace": 6,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 10,
    "kv_lora_rank": 7,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 5,
    "index_topk": 4,
    "index_head_dim": 8,
    "index_n_heads": 16,
    "indexer_types": ["full", "shared", "shared", "shared", "full", "shared"],
}
_T5 = {"d_model": 24, "d_kv": 6, "num_heads": 4, "d_ff": 37, "num_layers": 3, "dropout_rate": 0.0}
_BART = {
    "d_model": 24,
    "dropout": 0.0,
    "max_position_embeddings": 32,
    **{f"{side}_layers": 3 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 37 for side in ("encoder", "decoder")},
}
_MLLAMA = {"hidden_size": 24, "intermediate_size": 37, "num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "gemma4": ("Gemma4ForCausalLM", _GEMMA),
    "glm": ("GlmMoeDsaForCausalLM", _GLM),
    "t5": ("T5ForConditionalGeneration", {**_T5, "decoder_start_token_id": models.PAD}),
    "bart": ("BartForConditionalGeneration", _BART),
    "skipping": ("MllamaForCausalLM", {**_MLLAMA, "num_hidden_layers": 6, "cross_attention_layers": [1, 2, 5]}),
    "crossing": ("GPT2LMHeadModel", {**models.CONFIGS["gpt2"], "n_layer": 6, "add_cross_attention": True}),
}


def model_of(name, layout, **options):
    class_name, fields = MODELS[name]
    cls = getattr(transformers, class_name)
    model = models.randomized(cls(cls.config_class(**_TOKENS, **fields)))
    if layout:
        oslo.parallelize(model, micro_batch_size=2, **layout.arguments, **options)
    return model.train()


def batch_for(name, rows=5, seed=0):
    batch = models.labelled(name, rows, seed=seed, side="right")
    if name in ("t5", "bart"):
        batch["labels"] = batch["labels"][:, :6].contiguous()
    if name == "crossing":
        batch["encoder_hidden_states"] = torch.randn(rows, 4, 24, generator=torch.Generator().manual_seed(0))
    return batch


def step(model, batch):
    if getattr(model, "mpu", None):
        return oslo.forward_backward(model, **batch)
    loss = model(**batch).loss
    loss.backward()
    return loss.detach()


def train_evaluate_and_generate(name, layout, split=None, fused=False, checkpointing=False, frozen=()):
    model = model_of(name, layout, pipeline_split=split)
    if fused:
        model.fuse()
    if checkpointing:
        model.gradient_checkpointing_enable()
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in key for part in frozen))
    batch = batch_for(name)
    results = {"loss": step(model, batch), "gradients": gradients(model)}
    with torch.no_grad():
        output = model.eval()(**batch)
    results["outputs"] = {key: value for key, value in output.items() if isinstance(value, torch.Tensor)}
    if name not in ("t5", "bart"):  # what a padding position gives is nobody's concern
        results["outputs"]["logits"] *= batch["attention_mask"][..., None]
    prompts = models.tokens(3, side="left")
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": 2, "output_scores": True}
    generated = model.generate(**prompts, **options, return_dict_in_generate=True)
    return results | {"tokens": generated.sequences, "scores": generated.sequences_scores}


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("gemma4", [{"per_layer_input": ArgumentSource.SLICE, "shared_kv_states": ArgumentSource.COLLECTION}]),
        ("glm", [{"prev_topk_indices": ArgumentSource.RESULT}]),
        ("bart", [{}, {"encoder_hidden_states": ArgumentSource.ENCODER}]),
        ("crossing", [{}]),
    ],
)
def test_observation_finds_what_is_shared_and_nothing_else(name, found):
    assert [stack.arguments for stack in sharing_of(model_of(name, None)).finding.stacks] == found


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", ["gemma4", "glm", "t5", "bart", "skipping"])
@pytest.mark.parametrize(
    ("layout", "split"),
    [
        (Layout(1, 2), [3, 3]),  # for an encoder-decoder, between the two
        (Layout(1, 3), [1, 3, 2]),
        (Layout(1, 2, schedule="interleaved"), [2, 2, 1, 1]),
        (Layout(1, 2, schedule="zero_bubble"), [1, 2, 1, 2]),
        pytest.param(Layout(2, 2), [4, 2], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_any_cut_matches_transformers(ranks, name, layout, split):
    check(ranks, layout, train_evaluate_and_generate, name, split)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", ["gemma4", "t5"])
@pytest.mark.parametrize(
    "options", [{"fused": True}, {"checkpointing": True}, {"frozen": ("embed", "shared", "per_layer_", ".0.")}], ids=str
)
def test_with_other_options(ranks, name, options):
    check(ranks, Layout(1, 2), train_evaluate_and_generate, name, [4, 2], **options)


def one_step(name, layout):
    model = model_of(name, layout)
    return step(model, batch_for(name)), gradients(model)


def test_states_to_attend_to_are_an_input_of_every_stage(ranks):
    check(ranks, Layout(1, 2), one_step, "crossing")


def replicas_train(name, layout, engine):
    model = wrapped = model_of(name, layout, pipeline_split=[2, 4], fsdp=engine == "fsdp")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if layout and engine == "ddp":
        wrapped = DistributedDataParallel(model.gpu_modules(), process_group=model.mpu.get_data_parallel_group())
    if layout and engine == "zero":
        config = {"train_micro_batch_size_per_gpu": 5, "gradient_clipping": 0, "zero_optimization": {"stage": 2}}
        wrapped = optimizer = start_deepspeed(model, optimizer, config | {"zero_allow_untested_optimizer": True})
    for number in range(2):
        if layout:
            oslo.forward_backward(wrapped, **batch_for(name, seed=2 * number + model.mpu.data.rank))
        else:
            (sum(model(**batch_for(name, seed=2 * number + replica)).loss for replica in range(2)) / 2).backward()
        optimizer.step()
        model.zero_grad()
    return weights(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "t5"])
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero"])
def test_replicas(ranks, name, engine):
    check(ranks, Layout(1, 2, 2), replicas_train, name, engine)


def fail_then_train(name, layout, block):
    model = model_of(name, layout)
    calls = []

    def fail_once(*_):
        calls.append(None)
        if len(calls) == 2:
            raise KeyError("planted")

    layers = (layer for layer in model._placement.stage.blocks[block].modules() if isinstance(layer, torch.nn.Linear))
    with next(layers, torch.nn.Identity()).register_forward_hook(fail_once):
        error = error_from(step, model, batch_for(name))
    model.zero_grad()
    return error, (step(model, batch_for(name)), gradients(model))


@pytest.mark.parametrize(("name", "block"), [("gemma4", 0), ("t5", 3)])
@pytest.mark.parametrize("layout", [Layout(1, 3), Layout(1, 2, schedule="interleaved")], ids=str)
def test_one_stages_error_reaches_all_and_the_next_step_is_right(ranks, name, block, layout):
    errors, steps = zip(*ranks.run(layout.size, fail_then_train, name, layout, block), strict=True)
    assert all("planted" in error for error in errors), errors
    assert_same(steps, one_step(name, None))


def refusals():
    crossing, t5 = model_of("crossing", Layout(1, 2)), model_of("t5", Layout(1, 2))
    batch = batch_for("crossing")
    batch["encoder_hidden_states"].requires_grad_()
    return (
        error_from(step, crossing, batch),
        error_from(step, t5, batch_for("t5") | {"encoder_outputs": (torch.zeros(5, 9, 24),)}),
        error_from(t5.get_encoder(), **models.tokens()),
    )


def test_gradients_that_would_lie_on_several_stages_are_refused(ranks):
    for errors in ranks.run(2, refusals):
        reasons = "do not flow to the inputs", "Leave encoder_outputs out", "an encoder alone has no"
        assert all(reason in error for reason, error in zip(reasons, errors, strict=True)), errors


def test_blocks_that_run_in_a_loop_are_refused():
    loop = {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1}
    config = default_config("inkling2_loop_text", **loop)
    assert "more than once" in sharing_of(build_on_meta(class_for(config), config)).reason
