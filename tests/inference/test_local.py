"""What the engine in the caller's process gathers, runs and keeps."""

from unittest import mock

import pytest
import torch

import oslo
from oslo.inference.local import answer_all
from oslo.inference.request import Request
from tests.decoding.support import native_calls
from tests.inference.test_batching import CONFIGS, alone, plain
from tests.support.engines import Recipe, deepspeed_engine

PROMPT = [5, 6, 7]


def tokens_of(model, count):
    (outputs,) = answer_all(model, [Request(0, PROMPT, count)])
    return [output.token for output in outputs]


def under_zero_3():
    from deepspeed.runtime.zero.partition_parameters import Init

    model = oslo.parallelize(plain(CONFIGS["llama"])).fuse()
    engine = deepspeed_engine(model, Recipe("zero3"))
    answer, counts = tokens_of(model, 2 + 3 * model.mpu.data.rank), []
    for length in (2, 6):
        with mock.patch.object(Init, "_ensure_availability_of_partitioned_params", autospec=True) as gathers:
            tokens_of(model, length)
        counts.append(gathers.call_count)
    tokens = torch.tensor([PROMPT])
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
    return answer, counts


@pytest.mark.slow
def test_zero_3_gathers_as_often_for_a_long_answer_as_for_a_short_one(ranks):
    for (answer, counts), length in zip(ranks.run(2, under_zero_3), (2, 5), strict=True):
        assert answer == alone(plain(CONFIGS["llama"]), Request(0, PROMPT, length))
        assert 0 < counts[0] == counts[1]


def test_the_native_step_follows_each_update_and_leaves_no_copies(tmp_path):
    plain(CONFIGS["llama"]).save_pretrained(tmp_path)
    model = oslo.AutoModelForCausalLM.from_pretrained(tmp_path).fuse()
    settings = model._decoder.settings
    with torch.autocast("cpu", torch.bfloat16), native_calls() as calls:
        before = tokens_of(model, 6)
        assert calls and not settings.is_frozen and not settings.bfloat16.in_use()
        model.lm_head.weight.data[before[0]] = 0
        assert tokens_of(model, 6)[0] != before[0]
