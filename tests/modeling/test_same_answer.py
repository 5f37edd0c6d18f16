"""Every family and head, at every layout, against plain transformers in one process."""

import pytest
import torch

import oslo
from tests.support import models
from tests.support.compare import backward, check, gradients, outputs_of, weights
from tests.support.kernels import ARE_BUILT, Recorder
from tests.support.models import BASE_MODELS, LANGUAGE_MODELS, LAYOUTS, OTHER_HEADS, Layout

layouts = pytest.mark.parametrize("layout", LAYOUTS, ids=str)
families = pytest.mark.parametrize("name", LANGUAGE_MODELS)
fused_or_not = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])


def train_three_steps(name, layout, fused=False, checkpointing=None, **overrides):
    """Seven padded rows in micro-batches of three, at another length each step, with clipping."""
    model = models.sharded(name, layout, fused, **overrides).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    steps = []
    with Recorder() as kernels:
        for step, length in enumerate((8, 5, 11)):
            loss = backward(model, models.labelled(name, length=length, seed=step))
            grads = gradients(model)
            norm = model.clip_grad_norm_(0.5) if layout else torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            steps.append({"loss": loss, "gradients": grads, "norm": norm})
            optimizer.step()
            optimizer.zero_grad()

    expected = {"norm_forward", "norm_backward", "activation_forward", "activation_backward"} if fused else set()
    if fused and model.mpu.is_pipeline_last_stage():
        expected |= {"cross_entropy_stats", "cross_entropy_gradient"}
    assert (expected <= set(kernels.counts) and bool(kernels.counts) == fused) if ARE_BUILT else not kernels.counts
    return steps, weights(model)


@fused_or_not
@pytest.mark.parametrize("layout", [Layout(1, 1), *LAYOUTS], ids=str)
@families
def test_training_matches_transformers(ranks, name, layout, fused):
    check(ranks, layout, train_three_steps, name, fused=fused)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("checkpointing", ["reentrant", "non-reentrant"])
@families
def test_training_with_gradient_checkpointing_matches(ranks, name, checkpointing):
    check(ranks, Layout(2, 2), train_three_steps, name, fused=True, checkpointing=checkpointing)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("name", "layout", "overrides"),
    [
        ("GPT2LMHeadModel", Layout(3, 1), {"activation_function": "gelu"}),
        ("GPT2LMHeadModel", Layout(1, 4), {}),
        ("GPT2LMHeadModel", Layout(1, 3), {"pipeline_split": [1, 2, 1], "micro_batch_size": 1}),
        ("GPT2LMHeadModel", Layout(2, 2), {"tie_word_embeddings": False, "attn_implementation": "eager"}),
        ("GPTJForCausalLM", Layout(2, 2), {"tie_word_embeddings": True}),
        ("LlamaForCausalLM", Layout(2, 2), {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("LlamaForCausalLM", Layout(2, 1), {"head_dim": 10}),
        ("LlamaForCausalLM", Layout(4, 1), {"attention_bias": True}),  # more ranks than KV heads
        ("LlamaForCausalLM", Layout(2, 2), {"num_key_value_heads": 1}),
    ],
    ids=str,
)
def test_training_matches_at_other_sizes_and_configs(ranks, name, layout, overrides):
    check(ranks, layout, train_three_steps, name, fused=True, **overrides)


def generate(name, layout, fused=False):
    model = models.sharded(name, layout, fused).eval()
    prompts = {**models.tokens(rows=3, length=6, side="left"), "max_new_tokens": 10}
    # Only the first rank has the reference's seed.
    torch.manual_seed(torch.distributed.get_rank() if layout else 0)
    sampled = model.generate(**prompts, do_sample=True, top_k=20)
    scored = model.generate(**prompts, return_dict_in_generate=True, output_logits=True)
    return {
        "sampled": sampled,
        "greedy": scored.sequences,
        "logits": scored.logits,
        "beams": model.generate(**prompts, num_beams=3, num_return_sequences=2),
        "static cache": model.generate(**prompts, cache_implementation="static"),
        "no cache": model.generate(prompts["input_ids"][:1], max_new_tokens=4, use_cache=False),
    }


@fused_or_not
@layouts
@families
def test_generation_from_left_padded_prompts_matches(ranks, name, layout, fused):
    check(ranks, layout, generate, name, fused=fused)


def tensors_of(output):
    return {key: value.detach() for key, value in output.items() if isinstance(value, torch.Tensor)}


def train_and_evaluate(name, layout, fused=False, labels=None, **overrides):
    model = models.sharded(name, layout, fused, **overrides).train()
    batch = models.labelled(name) | ({} if labels is None else {"labels": labels})
    outputs = []
    for output in outputs_of(model(**batch, output_logits=True) if layout else model(**batch)):
        (output.loss + 0.5 * output.get("mc_loss", 0)).backward()
        outputs.append(tensors_of(output))
    joined = {key: [output[key] for output in outputs] for key in outputs[0]}
    trained = {key: sum(parts) if key.endswith("loss") else torch.cat(parts) for key, parts in joined.items()}
    with torch.no_grad():
        evaluated = model.eval()(**batch)
    return trained, gradients(model), tensors_of(evaluated), list(evaluated), model.config.problem_type


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("layout", "fused"), [(Layout(2, 1), False), (Layout(1, 2), False), (Layout(2, 2), True)], ids=str
)
@pytest.mark.parametrize("name", LANGUAGE_MODELS + OTHER_HEADS)
def test_every_head_gives_the_same_losses_logits_and_gradients(ranks, name, layout, fused):
    check(ranks, layout, train_and_evaluate, name, fused=fused)


@pytest.mark.parametrize("name", ["GPT2ForSequenceClassification", "LlamaForSequenceClassification"])
@pytest.mark.parametrize("shape", [(7,), (7, 3)], ids=["regression", "multi-label"])
def test_classifiers_with_float_labels_match(ranks, name, shape):
    labels = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    check(ranks, Layout(1, 2), train_and_evaluate, name, labels=labels, num_labels=3 if len(shape) > 1 else 1)


def encode(name, layout):
    model = models.sharded(name, layout, fused=layout is not None).eval()
    batch = models.tokens(side="right")
    embeddings = torch.randn(2, 5, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    from_ids = model(batch["input_ids"], attention_mask=batch["attention_mask"], return_dict=False)[0]
    return from_ids.detach(), model(inputs_embeds=embeddings).last_hidden_state.detach()


@layouts
@pytest.mark.parametrize("name", BASE_MODELS)
def test_base_models_give_the_same_hidden_states(ranks, name, layout):
    check(ranks, layout, encode, name)


def smoothed(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.1)


def accumulate(name, layout, loss_fn):
    model = models.sharded(name, layout, fused=layout is not None).train()
    losses = []
    for seed in range(2):
        batch = models.labelled(name, seed=seed)
        if layout:
            losses.append(oslo.forward_backward(model, loss_fn=loss_fn, loss_weight=0.5, **batch))
        else:
            output = model(**batch)
            loss = loss_fn(output.logits, batch["labels"]) if loss_fn else output.loss
            (0.5 * loss).backward()
            losses.append(loss.detach())
    return losses, gradients(model)


@pytest.mark.parametrize("loss_fn", [None, smoothed], ids=["own loss", "loss_fn"])
@pytest.mark.parametrize("layout", [Layout(1, 1), *LAYOUTS], ids=str)
def test_forward_backward_accumulates_weighted_gradients(ranks, layout, loss_fn):
    check(ranks, layout, accumulate, "GPT2LMHeadModel", loss_fn)


def with_extra_arguments(name, layout, extra):
    model = models.sharded(name, layout, fused=layout is not None).train()
    return backward(model, models.labelled(name) | extra), gradients(model)


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": torch.tensor(100)},
        {"position_ids": torch.arange(3, 12)[None]},
        {"token_type_ids": torch.arange(63).view(7, 9) % 2},
        {"shift_labels": torch.arange(63).view(7, 9), "attention_mask": None},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_further_arguments_mean_what_they_do_in_transformers(ranks, extra):
    check(ranks, Layout(2, 2), with_extra_arguments, "GPT2LMHeadModel", extra)
