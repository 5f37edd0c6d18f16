"""A bounded load on a server whose cache is too small for it, and which loses a worker on the way."""

import os
import random
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest
import torch

from oslo.serving import DeployConfig
from tests.serving.test_server import Plain, figure
from tests.support import models
from tests.support.serving import running, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

CLIENTS = 24
REQUESTS = 72
CACHE_TOKENS = 512
# Keys and values so wide that the cache, and not Python, decides how far a worker grows.
SIZES = {"num_hidden_layers": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 256}
BYTES_PER_TOKEN = 16 * 2 * (2 * 256) * 4  # layers x keys and values x features x fp32

SYSTEM_PROMPTS = ["", "Be brief. " * 4, "You are a harbour master. " * 3]
CASES = [  # a prompt, and the tokens of its answer
    (SYSTEM_PROMPTS[number % 3] + f"Ship {number}. " * (1 + number * 7 % 16), 4 + number * 11 % 45)
    for number in range(CLIENTS)
]


@pytest.fixture(scope="module")
def wide(chatty, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    shutil.copytree(chatty, folder, dirs_exist_ok=True)
    torch.manual_seed(0)
    vocabulary = len(Plain(chatty).tokenizer)
    models.plain("LlamaForCausalLM", vocab_size=vocabulary, max_position_embeddings=4096, **SIZES).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def expected(wide):
    plain = Plain(wide)
    return {case: plain(*case) for case in CASES}


def private_bytes(pids):
    """Of the largest of these processes, without the pages of files."""
    sizes = [0]
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            memory = psutil.Process(pid).memory_info()
            sizes.append(memory.rss - getattr(memory, "shared", 0))
    return max(sizes)


@pytest.mark.parametrize("split", ["pipeline_parallel_size", "tensor_parallel_size"])
def test_every_answer_is_right_or_a_clear_error_and_memory_keeps_to_the_budget(wide, expected, split):
    outcomes = []

    def request(number):
        prompt, count = case = random.Random(number).choice(CASES)
        streams = number % 2 == 0
        try:
            answer = client.completions.create(model="wide", prompt=prompt, max_tokens=count, stream=streams)
            text = "".join(part.choices[0].text for part in (answer if streams else [answer]))
            outcomes.append("right" if text == expected[case] else "wrong")
        except openai.APIError as error:
            outcomes.append("told" if "Send the request again" in str(error) else repr(error))

    def has_answered(count):
        sizes.append(private_bytes(group.pids))
        return len(outcomes) >= count

    config = DeployConfig(model=wide, name="wide", port=0, max_cache_tokens=CACHE_TOKENS, **{split: 2})
    with (
        running(config) as server,
        openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        group = server.dispatcher.replicas[0].group
        sizes = [private_bytes(group.pids)]
        requests = clients.map(request, range(REQUESTS))
        wait_until(lambda: has_answered(REQUESTS // 3), seconds=300)
        os.kill(group.pids[1], signal.SIGKILL)
        wait_until(lambda: has_answered(REQUESTS), seconds=300)
        list(requests)
        assert figure(server, "oslo_preemptions") and figure(server, "oslo_reused_tokens")
        assert figure(server, "oslo_cache_free_tokens") == figure(server, "oslo_cache_tokens") == CACHE_TOKENS
        assert figure(server, "oslo_worker_restarts") == 1

    counts = Counter(outcomes)
    assert counts.keys() == {"right", "told"} and counts["told"] <= CLIENTS
    # Each worker has half of the cache. A step's activations take less than that again; all clients' tokens far more.
    budget = CACHE_TOKENS * BYTES_PER_TOKEN / 2
    assert sum(len(prompt) + count for prompt, count in CASES) > 5 * CACHE_TOKENS
    assert max(sizes) - sizes[0] < 2 * budget
