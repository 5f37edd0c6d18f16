"""With real templates, the tokens are `apply_chat_template`'s and the trained spans are TRL's assistant masks.

TRL has a twin of most templates, NAME_training, with `{% generation %}` blocks. Wherever the twin writes the same
tokens, its mask is the reference for the original, in which oslo has to find the turns by itself.
"""

import json
import random
import re

import numpy as np
import pytest
from jinja2 import TemplateError

from oslo.training import DatasetForTraining
from tests.support.chats import (
    TEMPLATES,
    TOOLS,
    assistant,
    calling,
    marked,
    result,
    template,
    tokenizer_with,
    user,
)

WITH_TOOLS = ["deepseekv3", "gemma4_v5", "glm4_7", "glm4moe", "gptoss", "llama3_1", "mistral_medium_3_5"]
WITH_TOOLS += ["nemotron_3_nano", "lfm2_v2", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder"]
WITHOUT_TOOLS = ["cohere2", "deepseek_r1_distill_v2", "gemma3", "idefics3", "llama3", "mistral", "phi3", "phi4"]
WITHOUT_TOOLS += ["smollm2"]
QUICK = [*WITH_TOOLS, *WITHOUT_TOOLS, "qwen3_training", "glm4moe_training", "lfm2_2_5"]
EVERY = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TEMPLATES]
# These take content only as a list of parts.
WANT_PARTS = ("idefics", "llava_next", "smolvlm.", "smolvlm_training")
# These twins leave a part of the turn untrained that the generation prompt does not supply, so oslo trains more.
NARROWER_TWINS = ("deepseekv4", "qwen3_5_nothink")
# With these, a turn may follow its generation prompt in no text that they write. test_turns.py has such chats.
JOINED = ("deepseek_r1_distill", "deepseekv3", "gptoss", "lfm2_2_5_v4", "lfm2_2_5_vl_v2", "olmo3_think")

SYSTEM = {"role": "system", "content": "Be brief."}
CONVERSATIONS = {
    "plain": [SYSTEM, user("Say yes"), assistant("yes"), user("Hvor er Oslo? 🙂"), assistant("I Norge. 奥斯陆")],
    "no system": [user("yes"), assistant("yes"), user("Again"), assistant("yes")],
    "reasoning": [
        user("2 + 2?"),
        assistant("Four.", reasoning_content="Count on."),
        user("And 3?"),
        assistant("Seven.", reasoning_content="Count further."),
    ],
    "inline reasoning": [user("2 + 2?"), assistant("<think>\nCount on.\n</think>\n\nFour.")],
    "tools": [user("Weather?"), calling("Wait."), result("Snow"), assistant("It snows."), user("Oh"), assistant("Ok")],
    "a bare call": [user("Weather?"), calling(""), result("Snow"), assistant("It snows.")],
}


def record_of(messages):
    return {"messages": messages, "tools": TOOLS if any("tool_calls" in message for message in messages) else None}


def in_its_dialect(name, messages):
    """The messages as a user of that template has to write them."""
    messages = json.loads(json.dumps(messages))
    source = template(name)
    for message in messages:
        if f"{name}.".startswith(WANT_PARTS):
            message["content"] = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", ()):
            if re.search(r"\+ tool\['function'\]\['arguments'\] \+", source):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            if "message.get('content') is none" in source and message.get("content") == "":
                del message["content"]
    return messages


def reference(name, record):
    """transformers' tokens, and its assistant mask if the template has one. None if the template refuses."""
    has_mask = "endgeneration" in template(name)
    try:
        found = tokenizer_with(name).apply_chat_template(
            in_its_dialect(name, record["messages"]), tools=record["tools"], return_assistant_tokens_mask=has_mask
        )
    except (TemplateError, TypeError):
        return None
    return found["input_ids"], found.get("assistant_masks")


def compare(name, records):
    """Returns the marked texts of each record that the template takes, and how many had a mask to compare with."""
    tokenizer, texts, masks = tokenizer_with(name), [], 0
    bare_call = reference(name, record_of(CONVERSATIONS["a bare call"][:2]))
    writes_calls = bare_call is not None and "Tromsø" in tokenizer.decode(bare_call[0])
    cases = []
    for record in records:
        if record["tools"] and not writes_calls:
            with pytest.raises(ValueError, match=r"'tool_calls', which the chat template does not write"):
                DatasetForTraining([record], tokenizer)
        elif found := reference(name, record):
            cases.append((record, found))
    dataset = DatasetForTraining([record for record, _ in cases], tokenizer)
    for number, (record, _) in enumerate(cases):
        items = [dataset[index] for index in np.flatnonzero(dataset.record_numbers == number)]
        masks += sum(compare_item(name, record, item, len(items) > 1) for item in items)
        texts.append([marked(item["input_ids"], item["labels"] != -100, tokenizer) for item in items])
    return texts, masks


def compare_item(name, record, item, is_divided):
    """It is the template's text for the chat up to some turn. Returns whether there was a mask to compare with."""
    tokenizer, messages = tokenizer_with(name), record["messages"]
    own_ids, own_mask = item["input_ids"].tolist(), (item["labels"] != -100).tolist()
    for end in range(len(messages), 0, -1):
        part = record | {"messages": messages[:end]}
        ids, mask = reference(name, part) or (None, None)
        # GLM's turns end where the next role begins, so a last turn gets that marker.
        gets_stop = name.startswith("glm") and mask is None and messages[end - 1]["role"] == "assistant"
        if (own_ids[:-1] if gets_stop else own_ids) == ids:
            break
    else:
        has_reasoning = any("reasoning_content" in one or "</think>" in one["content"] for one in messages)
        assert name.startswith(JOINED) and (has_reasoning or record["tools"])
        return False
    assert is_divided or all(message["role"] != "assistant" for message in messages[end:])
    if mask is None and f"{name}_training" in TEMPLATES and not name.startswith(NARROWER_TWINS):
        twin_ids, twin_mask = reference(f"{name}_training", part) or (None, None)
        mask = twin_mask if twin_ids == own_ids else None
    if mask is None:
        return False
    if is_divided:  # the turns that an earlier sequence has trained
        earlier = [place for place in range(own_mask.index(True)) if not mask[place]][-1]
        mask = [False] * earlier + mask[earlier:]
    assert marked(own_ids, own_mask, tokenizer) == marked(own_ids, mask, tokenizer)
    return True


@pytest.mark.parametrize("name", EVERY)
def test_tokens_and_spans_are_the_references(name):
    texts, masks = compare(name, list(map(record_of, CONVERSATIONS.values())))
    assert len(texts) >= (6 if name in WITH_TOOLS else 3) and (masks or name not in QUICK)
    for sequences in texts:
        text = "".join(sequences)
        trained = "".join(re.findall("⟦(.*?)⟧", text, flags=re.DOTALL))
        for word in ("I Norge", "Four", "Seven", "Wait.", "Tromsø", "It snows"):
            assert trained.count(word) == (word in text) and (len(sequences) > 1 or text.count(word) <= 1)
        assert not re.search(r"Hvor er|And 3\?|Weather\?|Snow", trained)


TEXTS = ["yes", "yes", " yes ", "\n\nA list:\n- a\n", "assistant", "user\n", "日本語 🙂", '{"a": "b\\n"}', "a  b", "0"]
TEXTS += ["<b>bold</b>", "<|im_end|>", "ends <|eot_id|> here", "<tool_response>x</tool_response>", "</s>", "a/b"]


def random_conversation(draw, has_tools):
    messages = [{"role": "system", "content": draw.choice(TEXTS)}] if draw.random() < 0.3 else []
    for _ in range(draw.randint(1, 4)):
        messages.append(user(draw.choice(TEXTS)))
        while has_tools and draw.random() < 0.3:
            messages += [calling(draw.choice(["", "Wait."]), {"city": draw.choice(TEXTS)}), result(draw.choice(TEXTS))]
        reasoning = {"reasoning_content": draw.choice(TEXTS)} if draw.random() < 0.3 else {}
        messages.append(assistant(draw.choice(TEXTS), **reasoning))
    return messages[: -1 if len(messages) > 3 and draw.random() < 0.2 else None]


@pytest.mark.parametrize("count", [6, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", QUICK)
def test_random_turns_and_texts(name, count):
    draw = random.Random(f"{name} {count}")
    texts, _ = compare(name, [record_of(random_conversation(draw, name in WITH_TOOLS)) for _ in range(count)])
    assert len(texts) > count / 2
