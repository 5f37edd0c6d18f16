"""The rest of `generate`, and `transformers.pipeline`. Greedy search, sampling and beams are in test_same_answer.py."""

import pytest
import torch
import torch.distributed as dist
import transformers

import oslo
from tests.support import models
from tests.support.compare import assert_same, check, error_from
from tests.support.engines import Recipe, deepspeed_engine
from tests.support.models import Layout

NAME = "GPT2LMHeadModel"
LAYOUTS = [Layout(2, 2, sequence=True), Layout(1, 2, schedule="interleaved"), Layout(2, 2, schedule="zero_bubble")]
layouts = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


class Streamer(list):
    put = list.append

    def end(self):
        self.append("end")


def is_rank(layout, rank):
    return layout is None or dist.get_rank() == rank


def prompts(rows=3):
    return {**models.tokens(rows, length=6, side="left"), "max_new_tokens": 8}


def with_options(name, layout):
    model, streamer = models.sharded(name, layout, fused=layout is not None).eval(), Streamer()

    def client_hangs_up(tokens, scores, **_):
        return (tokens.shape[1] >= 8 + torch.arange(3)) & is_rank(layout, 1)

    repetitive = torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6]])
    first = model.generate(**prompts(1), streamer=streamer, return_dict_in_generate=True)
    torch.manual_seed(dist.get_rank() if layout else 0)
    return {
        "streamed": list(streamer),
        "sampled beams": model.generate(**prompts(), do_sample=True, num_beams=2, top_p=0.9),
        "stopped on one rank": model.generate(**prompts(), stopping_criteria=[client_hangs_up]),
        "out of time on one rank": model.generate(**prompts(), max_time=1e-9 if is_rank(layout, 0) else 1e9),
        "processed": model.generate(**prompts(), repetition_penalty=1.5, bad_words_ids=[[9]], min_new_tokens=8),
        "continued": model.generate(first.sequences, cache=first.past_key_values, max_new_tokens=3),
        "prompt lookup": model.generate(repetitive, prompt_lookup_num_tokens=3, max_new_tokens=8),
        "assisted": model.generate(repetitive, assistant_model=models.plain(name, n_layer=3).eval(), max_new_tokens=8),
    }


@pytest.mark.sampled(every=3)
@layouts
def test_streamers_stopping_criteria_and_assistants_match(ranks, layout):
    check(ranks, layout, with_options, NAME)


def with_other_settings_on_one_rank():
    model = models.sharded(NAME, Layout(2, 1)).eval()
    return error_from(model.generate, **prompts(), suppress_tokens=list(range(dist.get_rank(), 101, 2)))


def test_ranks_that_choose_different_tokens_are_told(ranks):
    assert all("chose different tokens" in error for error in ranks.run(2, with_other_settings_on_one_rank))


def under_zero_3():
    model = models.sharded(NAME, Layout(2, 1, 2), fused=True)
    deepspeed_engine(model, Recipe("zero3")).eval()
    return model.generate(**prompts() | {"max_new_tokens": 2 + 3 * model.mpu.get_data_parallel_rank()})


def test_zero_3_replicas_may_finish_at_different_lengths(ranks):
    expected = [models.plain(NAME).eval().generate(**prompts() | {"max_new_tokens": n}) for n in (2, 2, 5, 5)]
    assert_same([ranks.run(4, under_zero_3)], expected)


def through_pipelines(folder, layout):
    def pipeline(task, head):
        if layout is None:
            model = getattr(transformers, head).from_pretrained(folder, pad_token_id=0)
        else:
            model = getattr(oslo, head).from_pretrained_with_parallel(folder, pad_token_id=0, **layout.arguments)
        return transformers.pipeline(task, model=model, tokenizer=tokenizer)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left", pad_token="!")
    texts = ["Oslo lies at the head of a", "The harbour"]
    generated = pipeline("text-generation", "AutoModelForCausalLM")(
        texts, do_sample=False, max_new_tokens=4, batch_size=2
    )
    return generated, torch.tensor(pipeline("feature-extraction", "AutoModel")(texts[0]))


@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(2, 2)], ids=str)
def test_transformers_pipelines_match(ranks, small_gpt2, layout):
    check(ranks, layout, through_pipelines, small_gpt2)


def hidden_states(name, layout):
    model = models.sharded(name, layout, fused=layout is not None).eval()
    return [state.detach() for state in model(models.tokens()["input_ids"], output_hidden_states=True).hidden_states]


@pytest.mark.parametrize("name", models.LANGUAGE_MODELS)
def test_tensor_ranks_give_whole_hidden_states(ranks, name):
    check(ranks, Layout(2, 1, sequence=True), hidden_states, name)


def asking_generate_for(name):
    model = models.sharded(NAME, Layout(1, 2)).eval()
    return error_from(model.generate, **prompts(), return_dict_in_generate=True, **{name: True})


@pytest.mark.parametrize("name", ["output_attentions", "output_hidden_states"])
def test_generate_refuses_what_no_stage_has_whole(ranks, name):
    assert all(f"{name} is not available" in error for error in ranks.run(2, asking_generate_for, name))
