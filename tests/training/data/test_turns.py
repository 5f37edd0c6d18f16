"""Each turn of a chat is trained once and in full, after the very text that a model would be prompted with."""

import re

import pytest
from torch.utils.data import ConcatDataset

from oslo.data import chat_template
from oslo.training import DatasetForTraining
from oslo.training.data.dataset import hold_out
from oslo.training.job import print_preview
from tests.support.chats import TOOLS, assistant, calling, marked, result, tokenizer_with, user

REASONED = [
    *(user("One?"), assistant("Answer 1", reasoning_content="Thought 1")),
    *(user("Two?"), assistant("Answer 2", reasoning_content="Thought 2")),
    *(user("Three?"), assistant("Answer 3", reasoning_content="Thought 3")),
]
PLAIN = [{"role": message["role"], "content": message["content"]} for message in REASONED]
INLINE = [user("One?"), assistant("<think>\nThought 1\n</think>\n\nAnswer 1"), *REASONED[2:]]
CALLS = [
    *(user("One?"), calling("", reasoning_content="Thought 4"), result("Snow")),
    *(calling("", reasoning_content="Thought 5"), result("Rain"), *REASONED[1:4]),
]
WORDS = re.compile(r"(?:Thought|Answer) \d")


def turns_in(dataset, tokenizer):
    """The text before each trained span, and the span's."""
    for item in dataset:
        pieces = re.split("[⟦⟧]", marked(item["input_ids"], item["labels"] != -100, tokenizer))
        yield from (("".join(pieces[:index]), pieces[index]) for index in range(1, len(pieces), 2))


CASES = {
    "Qwen 3": ("qwen3", {"messages": REASONED}, 3),
    "reasoning in the content": ("qwen3", {"messages": INLINE}, 3),
    "an exchange with calls": ("qwen3", {"messages": CALLS, "tools": TOOLS}, 2),
    "a question at the end": ("qwen3", {"messages": REASONED[:3]}, 1),
    "only the middle turn reasons": ("qwen3", {"messages": [*PLAIN[:2], *REASONED[2:4], *PLAIN[4:]]}, 2),
    "no reasoning": ("qwen3", {"messages": PLAIN}, 1),
    "thinking is off": ("qwen3", {"messages": PLAIN, "chat_template_kwargs": {"enable_thinking": False}}, 3),
    "a template that keeps it": ("qwen3_training", {"messages": REASONED}, 1),
    "a prompt that opens it": ("qwen3_5_think", {"messages": REASONED}, 3),
    "the same without reasoning": ("qwen3_5_think", {"messages": PLAIN}, 3),
    "GLM": ("glm4_7", {"messages": REASONED}, 3),
    "gpt-oss": ("gptoss", {"messages": REASONED}, 3),
    "an answer strips its calls' reasoning": ("gptoss", {"messages": CALLS, "tools": TOOLS}, 3),
    "even a last turn's is stripped": ("deepseek_r1_distill", {"messages": INLINE}, 3),
}


@pytest.mark.parametrize("case", CASES)
def test_each_turn_is_trained_with_its_reasoning_after_its_generation_prompt(case):
    name, record, sequences = CASES[case]
    tokenizer, messages = tokenizer_with(name), record["messages"]
    dataset = DatasetForTraining([record], tokenizer)
    options = {"tools": record.get("tools"), "tokenize": False, **record.get("chat_template_kwargs", {})}
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, (before, turn) in zip(answers, turns_in(dataset, tokenizer), strict=True):
        prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, **options)
        assert before.rstrip("\n") == prompt.rstrip("\n") and (before + turn).startswith(prompt)
        assert sorted(WORDS.findall(turn)) == sorted(WORDS.findall(str(messages[index])))
    assert len(dataset) == sequences and "lose" not in dataset.summary()
    assert ("1 records are divided" in dataset.summary()) == (sequences > 1)


def test_an_untrained_turn_gets_no_sequence():
    tokenizer = tokenizer_with("qwen3")
    dataset = DatasetForTraining([{"messages": [REASONED[0], REASONED[1] | {"weight": 0}, *REASONED[2:]]}], tokenizer)
    assert [re.findall(r"Thought \d", turn) for _, turn in turns_in(dataset, tokenizer)] == [
        ["Thought 2"],
        ["Thought 3"],
    ]


def test_a_template_that_cannot_write_a_turn_alone_is_named_in_the_summary():
    source = "{{ raise_exception('no') if messages | length == 2 and 'One' in messages[0].content }}"
    dataset = DatasetForTraining(
        [{"messages": REASONED}], tokenizer_with(source + tokenizer_with("qwen3").chat_template)
    )
    assert len(dataset) == 1 and "1 records are trained as one sequence" in dataset.summary()


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_chat_is_held_out_whole(is_wrapped):
    tokenizer = tokenizer_with("qwen3")
    dataset = DatasetForTraining([{"messages": [user(f"#{n}#"), *REASONED[1:]]} for n in range(10)], tokenizer)
    parts = hold_out(ConcatDataset([dataset[:15], dataset[15:]]) if is_wrapped else dataset, 30, 0)
    kept, held = ({tokenizer.decode(item["input_ids"]).split("#")[1] for item in part} for part in parts)
    assert (len(kept), len(held)) == (7, 3) and list(map(len, parts)) == [21, 9]


def test_turns_beyond_the_limit_are_not_rendered(monkeypatch):
    rendered, render = [], chat_template.render_chats

    def counting(conversations, **options):
        rendered.append(len(conversations[0]))
        return render(conversations, **options)

    monkeypatch.setattr(chat_template, "render_chats", counting)
    dataset = DatasetForTraining([{"messages": REASONED[:2] * 500}], tokenizer_with("qwen3"), 200)
    assert len(dataset) > 5 and dataset.dropped and sum(rendered) < 4000


def test_a_preview_shows_all_the_sequences_of_a_record(capsys):
    tokenizer = tokenizer_with("qwen3")
    print_preview(DatasetForTraining([{"messages": REASONED}] * 2, tokenizer), 1, tokenizer)
    assert re.findall(r"⟦<think>\nThought (\d)", capsys.readouterr().out) == ["1", "2", "3"]


def test_a_preview_of_500_exchanges_decodes_each_token_a_few_times(capsys):
    tokenizer, sizes = tokenizer_with("smollm2"), []
    dataset = DatasetForTraining([{"messages": [user("Hvor? 🙂"), assistant("奥斯陆")] * 500}], tokenizer)
    (item,), decode = dataset, tokenizer.decode
    expected = marked(item["input_ids"], item["labels"] != -100, tokenizer)

    def counting(ids, **options):
        sizes.append(len(ids))
        return decode(ids, **options)

    tokenizer.decode = counting
    print_preview(dataset, 1, tokenizer)
    assert expected in capsys.readouterr().out and sum(sizes) < 8 * len(item["input_ids"])


def test_a_preview_keeps_a_character_whole_that_two_runs_share(capsys):
    tokenizer = tokenizer_with("smollm2")
    ids = tokenizer("a 奥 b")["input_ids"]
    labels = [-100] * (len(ids) - 2) + ids[-2:]
    print_preview(DatasetForTraining([{"tokens": ids, "labels": labels}]), 1, tokenizer)
    assert re.search("a ?⟦ ?奥 b⟧", capsys.readouterr().out)
