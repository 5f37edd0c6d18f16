import gc
import os
import tempfile
from unittest import mock

# Set before torch is imported. The references are CPU runs, and the ranks talk over gloo.
if os.environ.get("OSLO_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_WAIT_POLICY"] = "passive"  # tests share the cores, so an idle thread must not spin
if hasattr(os, "SCHED_BATCH"):  # with more ranks than cores, gloo's threads otherwise interrupt each other's work
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
_CACHE = tempfile.TemporaryDirectory(prefix="oslo-cache-")
os.environ["OSLO_CACHE"] = _CACHE.name
os.environ.setdefault("OSLO_SKIP_CHECK", "1")  # these tests compare with transformers themselves

import pytest  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

# MKL sets up its vector functions on first use. If two threads get there together, one computes with an error of 5e-5.
torch.ones(1).tanh()

pytest.register_assert_rewrite("tests.support")

from tests.support import models  # noqa: E402
from tests.support.hub import Client, Hub  # noqa: E402
from tests.support.kernels import Recorder  # noqa: E402
from tests.support.ranks import Ranks  # noqa: E402
from tests.support.tiers import mark_all_but_pairs_as_slow  # noqa: E402


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    mark_all_but_pairs_as_slow(items)
    for item in items:
        if "cpu_launches" in item.fixturenames:
            item.add_marker(pytest.mark.cpu_kernels)
    gc.freeze()  # no collection need look through the imports and the tests again


@pytest.fixture(autouse=True)
def own_environment():
    """Loading a model sets LOCAL_RANK for DeepSpeed, which would make a later test's Trainer look for a launcher."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def ranks():
    pools = Ranks()
    yield pools
    pools.close()


@pytest.fixture(autouse=True)
def paused_ranks(ranks):
    yield
    ranks.pause()


@pytest.fixture(scope="session")
def running_hub():
    hub = Hub()
    yield hub
    hub.close()


@pytest.fixture
def hub(running_hub):
    """A Hub on loopback. What a test publishes stays, so each needs names of its own."""
    running_hub.reset()
    yield running_hub
    assert not running_hub.strange_requests


@pytest.fixture
def client(hub, tmp_path):
    """A machine that has downloaded nothing from that Hub."""
    return Client(hub.endpoint, tmp_path / "huggingface")


@pytest.fixture
def launches():
    """Counts, by name, the native kernels that run."""
    with Recorder() as recorder:
        yield recorder.counts


@pytest.fixture(scope="session")
def small_gpt2(tmp_path_factory):
    """A folder with GPT-2's tokenizer and a narrow, random model for it."""
    folder, sizes = tmp_path_factory.mktemp("gpt2"), {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 64}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """A narrow, random Llama with a chat tokenizer whose 259 tokens are mostly bytes, so that it writes any script."""
    folder = tmp_path_factory.mktemp("chatty")
    source = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = source.train_new_from_iterator(["a"], 259)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = models.plain("LlamaForCausalLM", **sizes)
    model.save_pretrained(folder)
    return folder
