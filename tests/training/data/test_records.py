"""Each format of record gives the tokens that its plain form gives, or is refused by name."""

import csv
import json
import re
import tracemalloc

import datasets
import numpy as np
import pyarrow.parquet
import pytest
import transformers

from oslo.data import chat_template
from oslo.data.chat_template import read_chat_template
from oslo.training import DatasetForTraining
from oslo.training.data import tokenizing
from oslo.training.data.loader import pad
from oslo.training.data.token_cache import RecordFiles
from oslo.training.reporting.prompting import prompts_and_answers
from tests.support.chats import TOOLS, assistant, calling, result, shown, tokenizer_with, tokens_of, trained, user

CHAT = [user("Hi"), assistant("Hello"), user("Bye"), assistant("So long")]
TOOL_CHAT = [user("Weather?"), calling("Wait."), result("Snow"), assistant("It snows.")]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call><|im_end|>\n'
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def qwen3():
    return tokenizer_with("qwen3")


def test_the_tools_reach_the_template(qwen3):
    ids, _ = tokens_of({"messages": TOOL_CHAT, "tools": TOOLS}, qwen3)
    assert ids == qwen3.apply_chat_template(TOOL_CHAT, tools=TOOLS)["input_ids"]
    assert "Looks it up." in qwen3.decode(ids)


def test_a_turn_with_a_call_is_trained_whole_though_the_last_turn_is_written_differently(qwen3):
    assert trained({"messages": TOOL_CHAT}, qwen3) == [f"Wait.\n{CALL}", "<think>\n\n</think>\n\nIt snows.<|im_end|>\n"]
    call = "<tool_call>weather<arg_key>city</arg_key><arg_value>Tromsø</arg_value></tool_call>"
    spans = trained({"messages": TOOL_CHAT}, tokenizer_with("glm4_7"))
    assert spans == [f"</think>Wait.{call}<|observation|>", "</think>It snows.<|user|>"]


@pytest.mark.parametrize("content", ["", None, []])
def test_a_call_without_content_is_trained(qwen3, content):
    assert trained({"messages": [TOOL_CHAT[0], calling(content), *TOOL_CHAT[2:]]}, qwen3)[0] == CALL


@pytest.mark.parametrize("name", ["qwen2_5", "glm4moe", "deepseekv3_v2"])  # the last can only take them as text
def test_arguments_as_json_are_the_object(name):
    tokenizer = tokenizer_with(name)
    as_object, as_text = (
        shown({"messages": [user("?"), calling("Wait.", arguments)]}, tokenizer)
        for arguments in ({"city": "Tromsø"}, '{"city":"Troms\\u00f8"}')
    )
    assert as_text == as_object and "Tromsø" in as_text and '\\"' not in as_text and "'city'" not in as_text


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def in_parts(message, kind="text"):
    return message | {"content": [{"type": kind, "text": message["content"]}]}


FUNCTION = TOOL_CHAT[1]["tool_calls"][0]["function"]
PLAIN_TOOL_CHAT = {"messages": [TOOL_CHAT[0], calling(""), *TOOL_CHAT[2:]], "tools": TOOLS}
LAST_ONLY = {"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}
REASONED = {"messages": [CHAT[0], assistant("Hello", reasoning_content="Greet.")]}
SAME = {
    "content parts": ({"messages": list(map(in_parts, CHAT))}, {"messages": CHAT}),
    "output_text parts": ({"messages": [CHAT[0], in_parts(CHAT[1], "output_text")]}, {"messages": CHAT[:2]}),
    "a refusal": ({"messages": [CHAT[0], assistant(None, refusal="Hello")]}, {"messages": CHAT[:2]}),
    "a number": ({"messages": [CHAT[0], assistant(4)]}, {"messages": [CHAT[0], assistant("4")]}),
    "null keys": ({"messages": [m | {"tool_calls": None, "weight": None} for m in CHAT]}, {"messages": CHAT}),
    "arrays and NaN": ({"messages": np.array(CHAT), "tools": float("nan")}, {"messages": CHAT}),
    "as pandas writes a cell": ({"messages": repr(CHAT)}, {"messages": CHAT}),
    "roles as typed": ({"messages": [CHAT[0] | {"role": "User:"}, CHAT[1] | {"role": "GPT "}]}, {"messages": CHAT[:2]}),
    "tokens with a point": ({"input_ids": [5.0, 6.0]}, {"tokens": [5, 6]}),
    "developer": ({"messages": [SYSTEM | {"role": "developer"}, *CHAT]}, {"messages": [SYSTEM, *CHAT]}),
    "thinking": ({"messages": [CHAT[0], assistant("Hello", thinking="Greet.")]}, REASONED),
    "a thinking part": (
        {"messages": [CHAT[0], assistant([{"type": "thinking", "thinking": "Greet."}, {"text": "Hello"}])]},
        REASONED,
    ),
    "ShareGPT": (
        {"conversations": sharegpt(("human", "Hi"), ("gpt", "Hello")), "system": "Be brief."},
        {"messages": [SYSTEM, *CHAT[:2]]},
    ),
    "ShareGPT with tools": (
        {
            "conversations": sharegpt(
                ("human", "Weather?"),
                ("function_call", json.dumps(FUNCTION)),
                ("observation", "Snow"),
                ("gpt", "It snows."),
            ),
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
        PLAIN_TOOL_CHAT,
    ),
    "OpenAI's functions": (
        {
            "messages": [
                TOOL_CHAT[0],
                assistant(None, function_call=FUNCTION),
                {"role": "function", "name": "weather", "content": "Snow"},
                TOOL_CHAT[3],
            ],
            "functions": [TOOLS[0]["function"]],
        },
        PLAIN_TOOL_CHAT,
    ),
    "a result as an object": (
        {"messages": [*TOOL_CHAT[:2], result({"sky": "grå"}), TOOL_CHAT[3]]},
        {"messages": [*TOOL_CHAT[:2], result('{"sky": "grå"}'), TOOL_CHAT[3]]},
    ),
    "prompt and completion": ({"prompt": CHAT[:3], "completion": CHAT[3:], "label": True}, LAST_ONLY),
    "a completion of text": ({"prompt": CHAT[:3], "completion": "So long"}, LAST_ONLY),
    "loss: false": ({"messages": [CHAT[0], CHAT[1] | {"loss": False}, *CHAT[2:]]}, LAST_ONLY),
    "input_ids": ({"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {"tokens": [5, 6, 7], "labels": [-100, 6, 7]}),
    "masks": (
        {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "completion_mask": [0, 0, 0, 1]},
        {"tokens": [5, 6, 7], "labels": [-100, -100, 7]},
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_a_format_gives_what_its_plain_form_gives(qwen3, name):
    record, plain = SAME[name]
    assert tokens_of(record, qwen3) == tokens_of(plain, qwen3)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_file_gives_what_its_records_give(qwen3, tmp_path, suffix):
    other_call = {"messages": [user("?"), calling("", {"days": 2})], "tools": TOOLS}
    records = [PLAIN_TOOL_CHAT, other_call, LAST_ONLY, {"prompt": CHAT[:1], "completion": CHAT[1:2]}]
    rows = [{key: record.get(key) for key in ("messages", "tools", "prompt", "completion")} for record in records]
    path = tmp_path / f"data.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif suffix == "csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            cells = [[value and json.dumps(value) for value in row.values()] for row in rows]
            csv.writer(file, delimiter=";").writerows([[key.title() for key in rows[0]], *cells])
    else:
        path.write_text(json.dumps({"conversations": rows}) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    read, plain = DatasetForTraining(RecordFiles([str(path)]), qwen3), DatasetForTraining(records, qwen3)
    assert len(read) == 4 and read.fingerprint == plain.fingerprint


def test_the_next_roles_marker_is_trained_where_nothing_else_ends_a_turn():
    tokenizer = tokenizer_with("glm4moe")
    dataset = DatasetForTraining([{"messages": CHAT}], tokenizer)
    assert trained({"messages": CHAT}, tokenizer) == [f"\n<think></think>\n{x}<|user|>" for x in ("Hello", "So long")]
    assert tokenizer.decode(dataset.stop_tokens) == "<|user|>" and "got '<|user|>' at their end" in dataset.summary()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
            "{{ 'assistant:' * add_generation_prompt }}",
            "user: Hi\nassistant:⟦ Hello\n⟧user: Bye\nassistant:⟦ So long\n</s>⟧",
        ),
        (
            "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
            "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
            "{{ 'assistant:' * add_generation_prompt }}",
            "user:Hi<|im_end|>assistant:⟦Hello<|im_end|>⟧user:Bye<|im_end|>assistant:⟦So long<|im_end|>⟧",
        ),
    ],
    ids=["no marker at all", "generation blocks without the marker"],
)
def test_a_stop_is_trained_with_a_template_written_by_hand(source, expected):
    assert shown({"messages": CHAT}, tokenizer_with(source)) == expected


def test_only_the_last_turns_marker_stops_a_model_whose_turns_have_several_parts():
    tokenizer = tokenizer_with("gptoss")
    stops = DatasetForTraining([{"messages": [*TOOL_CHAT, *CHAT]}], tokenizer).stop_tokens
    assert {*tokenizer.convert_ids_to_tokens(stops)} == {"<|return|>", "<|call|>"}


@pytest.mark.parametrize("name", ["smollm2", "smollm2_training"])
def test_a_turn_of_weight_0_is_not_trained(name):
    tokenizer = tokenizer_with(name)
    assert trained(LAST_ONLY, tokenizer) == ["So long<|im_end|>\n"]
    in_a_row = [assistant("First"), user(""), assistant("A", weight=0), assistant("B", weight=1), assistant("")]
    assert trained({"messages": in_a_row}, tokenizer) == [f"{text}<|im_end|>\n" for text in ("First", "B", "")]


def test_an_evaluators_target_ends_where_generation_would(qwen3):
    dataset = DatasetForTraining([{"messages": CHAT}], tokenizer_with("phi3"))  # which writes more after <|end|>
    ((prompt, answer),) = prompts_and_answers(pad([dataset[0]]), qwen3, dataset.stop_tokens)
    assert qwen3.decode(prompt).endswith("Bye<|end|>\n<|assistant|>\n") and qwen3.decode(answer) == "So long<|end|>"


def test_a_tokenizer_without_offsets_gives_the_same_spans():
    tokenizer = transformers.ByT5Tokenizer(chat_template=tokenizer_with("mistral_v3").chat_template, bos_token="<pad>")
    assert trained({"messages": CHAT}, tokenizer) == ["Hello</s>", "So long</s>"]


def test_alpacas_system_and_history_are_in_the_prompt(qwen3):
    record = {"instruction": "Add.", "input": "1, 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Yo"]]}
    assert shown(record, qwen3) == "Be brief.\n\nHi\n\nYo\n\nAdd.\n\n1, 2\n\n⟦3</s>⟧"


def test_a_records_variables_reach_the_template(qwen3):
    record = {"messages": CHAT[:2], "chat_template_kwargs": {"enable_thinking": False}}
    assert shown(record, qwen3).endswith("</think>\n\n⟦Hello<|im_end|>\n⟧")


PAIR = {"prompt": "a", "completion": " b"}
IMAGE = {"type": "image_url", "image_url": {"url": "cat.png"}}


@pytest.mark.parametrize(
    ("name", "record", "without"),
    [
        ("label", PAIR | {"label": False}, PAIR),
        ("label", PAIR | {"label": "FALSE"}, PAIR),
        ("kto_tag", {"messages": CHAT, "kto_tag": 0}, {"messages": CHAT}),
        ("images", {"messages": CHAT, "images": ["cat.png"]}, {"messages": CHAT}),
        ("audio", {"text": "a", "audio": {"path": "a.wav"}}, {"text": "a"}),
        ("image_url", {"messages": [user([IMAGE, {"type": "text", "text": "Hi"}]), CHAT[1]]}, {"messages": CHAT[:2]}),
        ("rejected", PAIR | {"rejected": "c"}, PAIR),
        ("weight", PAIR | {"weight": 0}, PAIR),
        ("weight", {"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, {"messages": CHAT[:2]}),
        ("system", {"text": "a", "system": "b"}, {"text": "a"}),
        ("system", {"messages": [SYSTEM, *CHAT], "system": "Ramble."}, {"messages": [SYSTEM, *CHAT]}),
        ("tools", PAIR | {"tools": TOOLS}, PAIR),
        ("tools", {"messages": CHAT, "tools": TOOLS}, {"messages": CHAT}),
        ("tool_calls", {"messages": [CHAT[0], calling("Hello")]}, {"messages": CHAT[:2]}),
        ("position_ids", {"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, {"tokens": [5, 6, 7]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_with_a_meaning_is_refused_until_it_is_listed(name, record, without):
    tokenizer = tokenizer_with("smollm2")  # which writes no tools
    with pytest.raises(ValueError, match=f"Record 1: it has '{name}', .*ignore_fields"):
        DatasetForTraining(["fine", record], tokenizer)
    dataset = DatasetForTraining([record], tokenizer, ignore_fields=[name])
    assert dataset.fingerprint == DatasetForTraining([without], tokenizer).fingerprint
    assert f"'{name}' (1)" in dataset.summary()


def test_other_fields_are_named_and_stop_nothing(qwen3):
    records = [
        {"id": 1, "url": "a.png", "tags": ["x"], "images": [], "text": "a", "label": 0},
        {"id": 2, "\x1b[2J": 1, "messages": [CHAT[0] | {"lang": "en"}, CHAT[1]]},
    ]
    dataset = DatasetForTraining(records, qwen3)
    listed = "'id' (2), '\\x1b[2J' (1), 'label' (1), 'lang' (1), 'tags' (1), 'url' (1)"
    assert len(dataset) == 2 and dataset.summary().endswith(listed)


@pytest.mark.parametrize(
    ("name", "messages", "words"),
    [
        ("smollm2", REASONED["messages"], "lose reasoning"),
        ("llama3_1", TOOL_CHAT, "lose text of an assistant's"),
        ("gptoss", [CHAT[0], assistant("", tool_calls=TOOL_CHAT[1]["tool_calls"] * 2)], "lose tool calls"),
        ("smollm2", [*CHAT[:3], CHAT[3] | {"role": "assitant"}], "have a message of the unknown role 'assitant'"),
        ("phi3", [CHAT[0], result("Snow"), CHAT[1]], "lose a message of the role 'tool'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_template_leaves_out_is_counted_with_the_way_out(name, messages, words):
    tokenizer = tokenizer_with(name)
    summary = DatasetForTraining([{"messages": messages}, {"messages": CHAT}] * 2, tokenizer).summary()
    assert re.search(f"\n2 records {words}", summary)


def test_messages_with_broken_json_are_not_taken_for_plain_text_in_silence(qwen3):
    record = {"prompt": json.dumps(CHAT[:1])[:-1], "completion": json.dumps(CHAT[1:2])}
    assert "1 records are trained as plain text" in DatasetForTraining([record], qwen3).summary()


def test_the_nulls_that_arrow_fills_in_are_no_arguments(qwen3):
    records = [{"messages": [user("?"), calling("", arguments)]} for arguments in ({"city": "Bodø"}, {"days": 2})]
    read = DatasetForTraining(datasets.Dataset.from_list(records), qwen3)
    assert read.fingerprint == DatasetForTraining(records, qwen3).fingerprint


@pytest.mark.parametrize("form", ["as it is", "with blank lines", "in a tokenizer's config", "a model"])
def test_a_template_is_read_from_a_file_or_a_model(chatty, tmp_path, form):
    source = (chatty / "chat_template.jinja").read_text()
    (tmp_path / "as it is").write_text(source + "\n", encoding="utf-16")
    (tmp_path / "with blank lines").write_text(source + " \n\n\n")
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": [{"name": "default", "template": source}]}))
    path = {"a model": chatty, "in a tokenizer's config": tmp_path / "config.json"}.get(form, tmp_path / form)
    read = tokenizer_with(read_chat_template(str(path)))
    assert tokens_of({"messages": CHAT}, read) == tokens_of({"messages": CHAT}, tokenizer_with(source))


def test_a_broken_template_is_named_with_its_line(tmp_path):
    (tmp_path / "broken.jinja").write_text("{{ bos_token }}\n{% for %}")
    with pytest.raises(ValueError, match=r"broken\.jinja is not valid Jinja, at line 2"):
        read_chat_template(str(tmp_path / "broken.jinja"))


def test_reasoning_that_is_kept_or_not_meant_to_be_trained_is_no_loss(qwen3):
    earlier = [CHAT[0], assistant("Hello", reasoning_content="Greet.", weight=0), *CHAT[2:]]
    assert "\n" not in DatasetForTraining([REASONED, {"messages": earlier}], qwen3).summary()


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [user("?"), calling("", '{"city": ')]}, "its arguments for 'weather' must be an object"),
        ({"messages": [{"role": "user"}]}, 'needs a "role" and a "content"'),
        ({"conversations": ["Hi", "Hello"]}, "its conversations must be a list of messages"),
        ({"instruction": "a", "output": "b", "history": ["a"]}, "its history must be a list of pairs"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "a 0 or a 1 for each of its 2 tokens"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "'chosen', which belongs to a preference pair"),
    ],
)
def test_a_broken_record_is_named(qwen3, record, words):
    with pytest.raises(ValueError, match=f"Record 0: .*{words}"):
        DatasetForTraining([record], qwen3)


def test_a_long_chat_is_rendered_a_fixed_number_of_times(qwen3, monkeypatch):
    rendered, render = [], chat_template.render_chats

    def counting(conversations, **options):
        rendered.append(len(conversations[0]))
        return render(conversations, **options)

    monkeypatch.setattr(chat_template, "render_chats", counting)
    assert len(trained({"messages": CHAT * 250}, qwen3)) == 500
    assert sum(rendered) < 2200


@pytest.mark.parametrize("form", ["text", "prompt", "messages"])
def test_of_a_huge_record_only_the_start_is_tokenised(qwen3, monkeypatch, form):
    def record_with(text):
        forms = {"text": {"text": text}, "prompt": {"prompt": "a", "completion": text}}
        return forms.get(form, {"messages": [CHAT[0], assistant(text)]})

    sizes, encode = [], tokenizing.ExampleTokenizer._encode_whole

    def measuring(self, texts, with_offsets):
        sizes.extend(map(len, texts))
        return encode(self, texts, with_offsets)

    sentence = " Incomprehensibility characteristically international."  # with many characters to a token
    ids, mask = tokens_of(record_with(sentence * 400), qwen3)
    monkeypatch.setattr(tokenizing.ExampleTokenizer, "_encode_whole", measuring)
    record = record_with(sentence * 100_000)
    tracemalloc.start()
    kept = tokens_of(record, qwen3, max_seq_len=512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kept == (ids[:512], mask[:512]) and max(sizes) < 50_000 and peak < 100e6
