"""Each kind of state in a flat batch, under load with preemption and shared prefixes, against plain `generate`."""

import functools

import pytest
import torch

import oslo
from oslo.families import tiny
from oslo.inference.cache_size import CacheSize
from oslo.inference.engine import InferenceEngine
from oslo.inference.flat_runner import FlatRunner
from oslo.inference.lora import Adapters
from oslo.inference.request import Request
from oslo.kernels.paged_attention import PAGE_TOKENS
from oslo.mixers.flat.storage import STATES
from oslo.verification.published import FAMILIES
from tests.inference.test_batching import serve
from tests.mixers import hybrids
from tests.support.models import Layout
from tests.support.training import slow

PUBLISHED = {one.name: one for family in FAMILIES.values() for one in family}
GEMMA, GPT_OSS, DEEPSEEK = "google/gemma-4-E2B-it", "openai/gpt-oss-20b", "deepseek-ai/DeepSeek-V3"
WINDOW = 20
SYSTEM = list(range(10, 45))


def plain(name):
    if name not in PUBLISHED:
        return hybrids.plain(name).eval()
    config = PUBLISHED[name].config()
    cls = tiny.image_text_class(config) or tiny.head_class(config)
    config = tiny.tiny_config(cls, config)
    if getattr(config.get_text_config(), "sliding_window", None):
        config.get_text_config().sliding_window = WINDOW
    return tiny.random_model(cls, config).eval()


def generated(model, prompt, count):
    """The tokens, and their log-probabilities."""
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1).amax(-1)


@functools.cache
def load_and_answers(name):
    """Two answers to one prompt, others with its start, one that has a single token, and the first's next turn."""
    model = plain(name)
    first = [*SYSTEM, 50, 51]
    next_turn = [*first, *generated(model, first, 14)[0], 7, 8]
    prompts = [(0, first, 14), (0, first, 6), (1, [*SYSTEM, 60], 30), (2, [9], 50), (3, SYSTEM[:20], 30)]
    prompts.append((19, next_turn, 5))
    arrivals = [(at, Request(key, *rest, group=key, top_logprobs=0)) for key, (at, *rest) in enumerate(prompts)]
    return arrivals, [generated(model, *rest) for _, *rest in prompts]


def served(name, layout, fuses, arrivals):
    model = oslo.parallelize(plain(name), **layout.arguments)
    engine = InferenceEngine(model.fuse() if fuses else model, Adapters(model, {}))
    overlaps = layout.pipeline == 1 or engine.allocate(CacheSize(1, 1, 1)).steps_in_flight > 1
    assert type(engine.runner) is FlatRunner and engine.runner.divides_logits == (layout.tensor > 1 and overlaps)
    results = []
    for pages, slots in ((6, 5), (40, None)):  # too few, and then enough to keep every prefix
        outputs, planner = serve(engine, arrivals, pages, slots=slots)
        assert bool(planner.preemptions) == (pages == 6) and planner.reused_tokens >= 2 * PAGE_TOKENS
        logprobs = [[output.logprob for output in outputs[request.id]] for _, request in arrivals]
        results.append([([one.token for one in own], torch.tensor([one.value for one in own])) for own in logprobs])
    return results, dict(engine.needs.bytes_per_place), len(engine.runner.storage.all_pages())


def check(ranks, name, layout, fuses):
    arrivals, expected = load_and_answers(name)
    of_ranks = ranks.run(layout.size, served, name, layout, fuses, arrivals)
    for answers in (answers for results, *_ in of_ranks for answers in results):
        assert [tokens for tokens, _ in answers] == [tokens for tokens, _ in expected]
        torch.testing.assert_close([one for _, one in answers], [one for _, one in expected], rtol=0, atol=1e-4)
    return of_ranks[0][1:]


@pytest.mark.parametrize(
    ("name", "layout", "fuses"),
    [
        ("qwen3_5_moe_text", Layout(2, 1), True),
        ("nemotron_h", Layout(1, 1), True),
        ("lfm2_moe", Layout(1, 1), False),
        *(slow(name, Layout(1, 1), fuses) for name in ("kimi_linear", "falcon_h1") for fuses in (False, True)),
        slow("qwen3_next", Layout(2, 1), False),
        slow("olmo_hybrid", Layout(1, 2), True),
        slow("granitemoehybrid", Layout(2, 2), True),
        slow("lfm2_moe", Layout(2, 1), True),
        slow("bailing_hybrid", Layout(2, 1), True),
        slow("Qwen/Qwen3.5-27B", Layout(1, 2), True),
        slow("nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16", Layout(1, 2), False),
    ],
    ids=str,
)
def test_recurrent_states(ranks, name, layout, fuses):
    assert check(ranks, name, layout, fuses)[0][STATES] > 0


@pytest.mark.parametrize(
    ("layout", "fuses"), [(Layout(1, 1), True), slow(Layout(2, 1), False), slow(Layout(1, 2), True)], ids=str
)
@pytest.mark.parametrize("name", [GEMMA, GPT_OSS])
def test_windows_sinks_and_shared_keys(ranks, name, layout, fuses):
    sizes, layers = check(ranks, name, layout, fuses)
    assert sizes.keys() == {0, WINDOW}
    config = plain(name).config.get_text_config()
    if layout.pipeline == 1:
        assert layers == config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)


@pytest.mark.parametrize(
    ("layout", "fuses"), [(Layout(1, 1), True), slow(Layout(2, 1), True), slow(Layout(1, 1), False)], ids=str
)
def test_latents(ranks, layout, fuses):
    sizes, layers = check(ranks, DEEPSEEK, layout, fuses)
    config = plain(DEEPSEEK).config
    assert (sizes[0] == layers * PAGE_TOKENS * (config.kv_lora_rank + config.qk_rope_head_dim) * 4) == fuses
