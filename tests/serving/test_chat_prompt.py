"""The chat route writes a conversation as the trainer does."""

import json

import pytest

from oslo.serving import DeployConfig, inputs, protocol
from oslo.serving.errors import ApiError
from oslo.serving.served import Served
from oslo.training import DatasetForTraining
from tests.support.chats import FOLDER, TOOLS, assistant, calling, result, user

MESSAGES = [
    {"role": "developer", "content": "Be brief."},
    user([{"type": "text", "text": "Weather"}, {"type": "text", "text": "now?"}]),
    calling(None, '{"city": "Tromsø"}'),
    result("Snow"),
]


def prompt_for(served, **body):
    return inputs.chat(served, protocol.ChatRequest.parse(json.dumps(body).encode())).choices[0][0].prompt


def test_a_request_has_the_tokens_that_come_before_the_trained_answer(chatty):
    served = Served(DeployConfig(model=chatty, chat_template=FOLDER / "qwen2_5.jinja"))
    prompt = prompt_for(served, messages=MESSAGES, tools=TOOLS, tool_choice="none")
    record = {"prompt": MESSAGES, "completion": [assistant("It snows.")], "tools": TOOLS}
    item = DatasetForTraining([record], served.tokenizer)[0]
    assert item["input_ids"][item["labels"] == -100].tolist() == prompt
    assert all(
        words in served.tokenizer.decode(prompt) for words in ("Weather\nnow?", '{"city": "Tromsø"}', "Looks it")
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": MESSAGES}, "does not write tool calls"),
        ({"messages": MESSAGES[:2], "tools": TOOLS, "tool_choice": "none"}, "does not write tools"),
        ({"messages": MESSAGES[:2], "tools": TOOLS, "response_format": {"type": "json_object"}}, "rule out all tool"),
        ({"messages": [{"role": "user"}]}, 'needs a "role" and a "content"'),
    ],
)
def test_what_the_template_would_drop_is_refused(chatty, body, words):
    with pytest.raises(ApiError, match=words):
        prompt_for(Served(DeployConfig(model=chatty)), **body)
