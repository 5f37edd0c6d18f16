"""The serving engine over ranks, a deployed model, and a server on loopback. All answers are greedy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers

import oslo
from oslo.inference.request import Request
from oslo.kernels import native
from oslo.serving import DeployConfig
from tests.gpu.support import MARKS, run, with_replays
from tests.inference import test_batching as batching
from tests.inference import test_graphed_loop as graphed
from tests.inference import test_states as states
from tests.support import models
from tests.support.kernels import DEVICE
from tests.support.models import Layout
from tests.support.serving import call, running

pytestmark = MARKS
CONFIG = batching.CONFIGS["llama"]
PROMPTS = [[5, 6, 7], [9], list(range(10, 40)), list(range(10, 30))]
REQUESTS = [Request(index, prompt, 12, group=index) for index, prompt in enumerate(PROMPTS)]


@pytest.fixture(scope="module")
def expected():
    model = batching.plain(CONFIG)
    return [batching.alone(model, request) for request in REQUESTS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model, with a tokenizer whose words are the tokens' numbers."""
    folder = tmp_path_factory.mktemp("served")
    model = batching.plain(CONFIG)
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(models.VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def batched(layout):
    arrivals = [(2 * request.id, request) for request in REQUESTS]
    outputs, _ = batching.serve(batching.engine_for(CONFIG, layout), arrivals, pages=16)
    answers = batching.tokens_of(outputs)
    return [answers[request.id] for request in REQUESTS]


@pytest.mark.parametrize("layout", [Layout(1, 1), Layout(2, 1), Layout(1, 2)], ids=str)
def test_answers_in_a_batch_are_those_given_alone(ranks, expected, layout):
    has_graphs = DEVICE == "cuda" and layout.pipeline == 1
    assert run(ranks, layout, with_replays, batched, layout) == [[expected, has_graphs]] * layout.size


def tokens_under_load(name, arrivals):
    results, *_ = states.served(name, Layout(1, 1), True, arrivals)
    assert ("paged_attention" if DEVICE == "cuda" else "decode") in native.launched  # a CPU's step reads pages itself
    return [[tokens for tokens, _ in answers] for answers in results]


@pytest.mark.parametrize("name", ["olmo_hybrid", states.GEMMA, states.GPT_OSS, states.DEEPSEEK])
def test_each_kind_of_state_under_load(ranks, name):
    arrivals, answers = states.load_and_answers(name)
    ((found, has_graphs),) = run(ranks, Layout(1, 1), with_replays, tokens_under_load, name, arrivals)
    assert found == [[tokens for tokens, _ in answers]] * 2
    if name in ("olmo_hybrid", states.GEMMA):  # the others' experts, in fp32, wait for the device
        assert has_graphs == (DEVICE == "cuda")


def generated(name, layout, options):
    model = oslo.parallelize(graphed.plain(name), **layout.arguments).fuse() if layout else graphed.plain(name)
    prompts = {name: value.to(DEVICE) for name, value in graphed.PROMPTS.items()}
    torch.manual_seed(0)
    return (model if layout else model.to(DEVICE)).generate(**prompts, **graphed.LONG, **options).tolist()


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        ("llama", Layout(1, 1), {"do_sample": True, "top_p": 0.9}),
        ("llama", Layout(2, 1), {}),
        ("olmo_hybrid", Layout(1, 1), {}),
        (states.GEMMA, Layout(1, 1), {}),
    ],
    ids=str,
)
def test_generate_replays_graphs_and_gives_the_tokens_of_transformers(ranks, name, layout, options):
    expected = [generated(name, None, options), DEVICE == "cuda"]
    assert run(ranks, layout, with_replays, generated, name, layout, options) == [expected] * layout.size


def test_a_model_deployed_on_tensor_ranks_generates(folder):
    prompts = models.tokens(3, 6, side="left") | {"max_new_tokens": 8}
    with oslo.LlamaForCausalLM.from_pretrained_with_parallel(folder, tensor_parallel_size=2, deployment=True) as model:
        tokens = model.fuse().generate(**prompts)
    assert tokens.tolist() == transformers.LlamaForCausalLM.from_pretrained(folder).generate(**prompts).tolist()


def test_a_server_answers_several_requests_at_once(folder, expected):
    def complete(request):
        body = {"prompt": request.prompt, "max_tokens": request.max_tokens, "temperature": 0}
        status, reply = call(server.url, "completions", body)
        assert status == 200, reply
        return list(map(int, reply["choices"][0]["text"].split()))

    with running(DeployConfig(model=folder, port=0, max_cache_tokens=1024)) as server, ThreadPoolExecutor() as clients:
        assert list(clients.map(complete, REQUESTS)) == expected
