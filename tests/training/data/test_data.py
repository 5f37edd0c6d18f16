import copy

import pytest
import torch
import transformers

import oslo
from oslo.training import DatasetForTraining, ParallelDataLoader
from oslo.training.data.dataset import hold_out
from tests.support.training import records


@pytest.fixture(scope="module")
def tokenizers():
    names = {"gpt2": "openai-community/gpt2", "t5": "google-t5/t5-small", "chat": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    return {key: transformers.AutoTokenizer.from_pretrained(name) for key, name in names.items()}


def parts(record, tokenizer):
    item = DatasetForTraining([record], tokenizer)[0]
    ids, is_target = item["input_ids"], item["labels"] != -100
    assert torch.equal(item["labels"][is_target], ids[is_target])
    return ids[~is_target].tolist(), ids[is_target].tolist()


@pytest.mark.parametrize("kind", ["gpt2", "t5"])  # the second is SentencePiece, and adds an end token by itself
@pytest.mark.parametrize(("prompt", "answer"), [("Capital:", " Oslo"), ("It is un", "able"), ("2 + 2 =", "4")])
def test_the_prompt_has_its_own_tokens_and_the_answer_follows_it(tokenizers, kind, prompt, answer):
    tokenizer = tokenizers[kind]
    before, after = parts({"input": prompt, "output": answer}, tokenizer)
    assert before == tokenizer(prompt, add_special_tokens=False)["input_ids"]
    assert after[-1] == tokenizer.eos_token_id and tokenizer.decode(before + after[:-1]) == prompt + answer


def test_a_start_token_comes_once_and_is_no_target():
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", add_bos_token=True)
    assert parts({"text": "Hello"}, tokenizer) == ([50256], [15496, 50256])
    assert parts({"text": "<|endoftext|>Hello"}, tokenizer) == ([50256], [15496, 50256])
    assert parts({"prompt": "<|endoftext|>a", "completion": " b"}, tokenizer) == ([50256, 64], [275, 50256])


CHAT = [
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Hvor er Oslo? 🙂"},
    {"role": "assistant", "content": "\nI Norge. 奥斯陆"},
]


@pytest.mark.parametrize(
    ("turns", "last"), [(CHAT[:2] * 2, "yes"), (CHAT, CHAT[3]["content"])], ids=["plain", "it starts with a line break"]
)
def test_a_conversation_has_a_loss_on_the_assistants_turns(tokenizers, turns, last):
    tokenizer = tokenizers["chat"]
    item = DatasetForTraining([{"messages": turns}], tokenizer)[0]
    assert tokenizer.decode(item["input_ids"]) == tokenizer.apply_chat_template(turns, tokenize=False)
    assert item["input_ids"].tolist() == tokenizer.apply_chat_template(turns)["input_ids"]
    assert tokenizer.decode(parts({"messages": turns}, tokenizer)[1]) == f"yes<|im_end|>\n{last}<|im_end|>\n"


def test_a_template_that_writes_the_last_turn_differently(tokenizers):
    tokenizer = copy.deepcopy(tokenizers["chat"])
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{% if loop.last and m.role == 'assistant' %}hm, {% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    assert tokenizer.decode(parts({"messages": CHAT[:2] * 2}, tokenizer)[1]) == "yes<|im_end|>hm, yes<|im_end|>"


def test_a_role_counts_in_any_letter_case(tokenizers):
    typed = [{**turn, "role": f"{turn['role'].title()} "} for turn in CHAT]
    assert parts({"messages": typed}, tokenizers["chat"]) == parts({"messages": CHAT}, tokenizers["chat"])


def test_other_forms(tokenizers):
    tokenizer = tokenizers["gpt2"]
    before, after = parts({"instruction": "Add.", "input": "1, 2", "output": 3}, tokenizer)
    assert (tokenizer.decode(before), tokenizer.decode(after)) == ("Add.\n\n1, 2\n\n", "3<|endoftext|>")
    assert parts({"prompt": "a", "completion": " b", "text": None}, tokenizer) == ([64], [275, 50256])
    assert parts({"tokens": [5, 6, 7], "labels": "[-100, -100, 7]"}, None) == ([5, 6], [7])
    assert DatasetForTraining([{"tokens": [5], "labels": 2}])[0]["labels"].tolist() == 2


def test_truncated_and_dropped_records_are_counted(tokenizers):
    rows = [{"text": "a b"}, {"text": "a b c d e f"}, {"input": "a b c d e", "output": " f"}, {"text": " "}]
    data = DatasetForTraining(rows, tokenizers["gpt2"], 4)
    assert (len(data), data.truncated, data.dropped, len(data[1]["input_ids"])) == (2, 1, 2, 4)
    assert (data.within(2).truncated, data.truncated, len(data[:1]), len(data[-1:][0]["labels"])) == (2, 1, 1, 4)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"input": "a"}, "it has 'input', and a record needs text; or input and output"),
        ({"text": ["a"]}, "its text must be text, not a list"),
        ({"text": "\ud83d"}, "half of a surrogate pair"),
        ({"messages": CHAT}, "the tokenizer has no chat template"),
        ({"tokens": [1, 2], "labels": [1]}, "2 tokens and 1 labels"),
        ({"tokens": [1.5]}, "must be whole numbers"),
        (5, "must be a dict or a string"),
    ],
)
def test_a_bad_record_is_named(tokenizers, record, words):
    with pytest.raises(ValueError, match=f"Record 1: .*{words}"):
        DatasetForTraining(["fine", record], tokenizers["gpt2"])


def test_held_out_records_are_not_trained_on():
    kept, held = hold_out(DatasetForTraining({"tokens": [index, 1]} for index in range(50)), 20, 0)
    firsts = [[int(item["input_ids"][0]) for item in part] for part in (kept, held)]
    assert len(held) == 10 and sorted(firsts[0] + firsts[1]) == list(range(50)) and firsts[1] != list(range(10))


def rows_on_ranks():
    oslo.parallelize(
        transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=2)), tensor_parallel_size=2
    )
    data = [{"input_ids": [index] * (1 + index % 3), "labels": [index] * (1 + index % 3)} for index in range(11)]
    loader = ParallelDataLoader(data, 2, shuffle=True)
    return [[batch["input_ids"][:, 0].tolist() for batch in loader] for _ in range(2)]


def test_the_loader_shards_by_replica_and_reshuffles(ranks):
    first, same, second, _ = ranks.run(4, rows_on_ranks)
    assert first == same and first[0] != first[1] and len(first[0]) == len(second[0]) == 3
    assert sorted(index for batch in first[0] + second[0] for index in batch) == list(range(11))


def test_padding_is_masked_and_has_no_label():
    (batch,) = ParallelDataLoader(records(3), 3, pad_token_id=1)
    padding = batch["attention_mask"] == 0
    assert padding.any() and (batch["input_ids"][padding] == 1).all() and (batch["labels"][padding] == -100).all()
