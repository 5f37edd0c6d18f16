"""From logits to outputs: the distribution, seeds, log-probabilities, and tensor ranks that have a part each."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import oslo
from oslo.distributed.vocabulary import VocabularySplit
from oslo.inference.answers import Answers
from oslo.inference.request import Request
from tests.support import models
from tests.support.models import Layout

SIZE = models.VOCABULARY
SAMPLED = Request(0, [2, 5], 99, temperature=0.8, top_k=30, top_p=0.9, min_p=0.02, repetition_penalty=1.5)


@pytest.fixture(scope="module")
def model():
    return oslo.AutoModelForCausalLM.from_config(models.config_for("LlamaForCausalLM"))


def random_logits(*shape):
    return torch.randn(*shape, SIZE, generator=torch.Generator().manual_seed(0))


def outputs_of(model, requests, logits):
    """logits: (steps, requests, tokens) -> each step's outputs."""
    answers = Answers(model, None)
    answers.start([replace(request, id=key) for key, request in enumerate(requests)])
    chunks = [
        SimpleNamespace(request_id=key, wanted_logits=1, samples=True, scores_prompt=False)
        for key in range(len(requests))
    ]
    return [answers.outputs(chunks, step) for step in logits]


def tokens_of(*arguments):
    return [[output.token for output in step] for step in outputs_of(*arguments)]


def test_answers_without_a_seed_have_the_distribution_of_transformers(model):
    logits, count = random_logits(1), 4000
    warpers = [
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.02),
    ]
    expected = transformers.LogitsProcessorList(warpers)(torch.tensor([SAMPLED.prompt]), logits)[0].softmax(-1)
    torch.manual_seed(0)
    (outputs,) = outputs_of(
        model, [replace(SAMPLED, reports_sampled_logprob=True)] * count, logits.expand(1, count, -1)
    )
    tokens = torch.tensor([output.token for output in outputs])
    assert torch.allclose(torch.tensor([output.sampled_logprob for output in outputs]), expected[tokens].log())
    kept = expected > 0
    chi_squared = ((tokens.bincount(minlength=SIZE) - count * expected)[kept] ** 2 / (count * expected[kept])).sum()
    assert kept.sum() > 5 and torch.special.gammaincc((kept.sum() - 1) / 2, chi_squared / 2) > 0.001


def test_the_steps_of_an_answer_are_independent(model):
    torch.manual_seed(0)
    steps = tokens_of(
        model, [Request(0, [2], 9, temperature=1.0, top_k=2)] * 2000, torch.eye(2, SIZE).sum(0).expand(2, 2000, -1)
    )
    assert list(Counter(zip(*steps, strict=True)).values()) == pytest.approx([500] * 4, abs=70)


def test_torchs_seed_repeats_them(model):
    def tokens(seed):
        torch.manual_seed(seed)
        return tokens_of(model, [SAMPLED] * 4, random_logits(5, 4))

    assert tokens(1) == tokens(1) != tokens(2)


def test_rows_that_are_sampled_together_get_the_tokens_that_multinomial_gives_each_alone(model):
    logits, temperatures = random_logits(6), [0.7, 1.5, 0.7, 0.7, 1.5, 0.7]
    requests = [Request(row, [2], 9, temperature=heat, seed=row) for row, heat in enumerate(temperatures)]
    alone = [
        int(torch.multinomial((logits[row] / heat).softmax(-1), 1, generator=torch.Generator().manual_seed(row)))
        for row, heat in enumerate(temperatures)
    ]
    assert tokens_of(model, requests, logits[None]) == [alone] != [logits.argmax(-1).tolist()]


@pytest.mark.parametrize(("second", "token"), [(2.1, 1), (2.0, 2)])
def test_frequency_and_presence_count_the_answer_alone(model, second, token):
    logits = torch.tensor([[9, 0, 0], [9, 0, 0], [0, 9, 0], [3.0, second, 0.55]])[:, None]
    request = Request(0, [2], 9, presence_penalty=0.5, frequency_penalty=1.0)
    assert tokens_of(model, [request], logits) == [[0], [0], [1], [token]]


def test_logprobs_are_the_models_own(model):
    logits = random_logits(3)
    (outputs,) = outputs_of(model, [replace(SAMPLED, top_logprobs=count) for count in (0, None, 3)], logits[None])
    expected = logits.log_softmax(-1)
    assert outputs[0].logprob == (outputs[0].token, pytest.approx(float(expected[0, outputs[0].token])), [])
    assert outputs[1].logprob is None and outputs[1].sampled_logprob is None
    tokens, values = zip(*outputs[2].logprob.top, strict=True)
    assert list(tokens) == expected[2].topk(3).indices.tolist()
    assert values == pytest.approx(expected[2].topk(3).values.tolist())


def on_ranks(layout):
    model = oslo.parallelize(models.plain("LlamaForCausalLM"), **layout.arguments)
    own = getattr(model.get_output_embeddings(), "tokens", range(SIZE))
    reporting = replace(SAMPLED, reports_sampled_logprob=True, top_logprobs=SIZE - 20)
    requests = [reporting, replace(reporting, seed=3), replace(reporting, temperature=0.0)]
    logits = random_logits(6, 3)

    def summary(requests, logits):
        torch.manual_seed(model.mpu.tensor.rank)
        outputs = [output for step in outputs_of(model, requests, logits) for output in step]
        return torch.tensor(
            [[one.token, one.sampled_logprob, one.logprob.value, *sum(one.logprob.top, ())] for one in outputs]
        )

    with mock.patch.object(VocabularySplit, "join", side_effect=AssertionError):
        found = summary(requests, logits[..., own.start : own.stop])
    assert torch.allclose(found, summary(requests, logits), atol=1e-5)
    ruled = [replace(request, rules={"no_repeat_ngram_size": 1, "typical_p": 0.8}) for request in requests]
    assert torch.allclose(summary(ruled, logits[..., own.start : own.stop]), summary(ruled, logits), atol=1e-5)
    return found.tolist()


def test_tensor_ranks_return_the_same_outputs_from_their_parts_and_replicas_differ(ranks):
    first, second = ranks.run(2, on_ranks, Layout(2, 1))
    assert first == second
    first, second = ranks.run(2, on_ranks, Layout(1, 1))
    assert first[0::3] != second[0::3] and first[1::3] == second[1::3]
