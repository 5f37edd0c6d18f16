"""Brings a record of any common fine-tuning format to one of three forms: a chat, a completion, or tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from oslo.data.fields import FieldAccount, as_flag, as_list, as_object, as_text, is_blank, parsed, refusal
from oslo.data.messages import MEDIA, Chat, read_message, read_tools

IGNORED = -100
# The keys that make a record, in the order in which they are tried.
_TOKEN_KEYS = ("tokens", "input_ids")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_PAIRS = (("instruction", "output"), ("input", "output"), ("prompt", "completion"))
FORMS = (("text",), _PAIRS[1], _PAIRS[0], _PAIRS[2], *((key,) for key in (*_CHAT_KEYS, *_TOKEN_KEYS)))

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_PREFERENCES = ("chosen", "rejected", "rejected_response", "preferred_output", "non_preferred_output")
# Fields to which common formats give a meaning. One that the record's form has not used is refused, for this reason.
_MEANINGFUL = {
    **dict.fromkeys((*MEDIA, "pixel_values", "input_features"), "and this run trains on text alone"),
    **dict.fromkeys(_PREFERENCES, "which belongs to a preference pair, and this trainer learns from examples alone"),
    "completions": "which holds steps or answers to be judged, and this trainer learns from examples alone",
    **dict.fromkeys(("tools", "functions", "chat_template_kwargs"), "which only a record with messages can use"),
    **dict.fromkeys(("system", "history"), "for which a record of this form has no place"),
    **dict.fromkeys(_LOSS_MASKS, "which only a record of tokens can use"),
}
_VERDICTS = ("label", "kto_tag")
_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")
_OTHER_KEYS = ("labels", "attention_mask", "position_ids", "token_type_ids", "seq_lengths", "documents")
KEYS = (*dict.fromkeys(key for form in FORMS for key in form), *_MEANINGFUL, *_VERDICTS, *_WEIGHTS, *_OTHER_KEYS)
_BAD_NUMBERS = f"its tokens and labels must be whole numbers from 0, or {IGNORED} for no label."


class Completion(NamedTuple):
    """Plain text, with a loss on the answer."""

    prompt: str
    answer: str


class Tokens(NamedTuple):
    ids: list[int]
    labels: list[int] | int  # one for each token, or a classifier's one for all


Example = Chat | Completion | Tokens


def read_example(record: Any, account: FieldAccount) -> Example:
    """Raises ValueError with the cause. The names of the fields that it did not use go into `account`."""
    if not isinstance(record, str | Mapping):
        raise ValueError(f"a record must be a dict or a string, not a {type(record).__name__}.")
    fields = account.present({"text": record} if isinstance(record, str) else record)
    example = _take_example(fields, account)
    for key, value in fields.items():
        if is_blank(value):
            continue
        _refuse_if_meaningful(key, value, example)
        account.unused.add(key)
    if example is None:
        forms = "; or ".join(" and ".join(form) for form in FORMS)
        raise ValueError(f"it has {', '.join(map(repr, fields)) or 'no values'}, and a record needs {forms}.")
    return example


def _take_example(fields: dict[str, Any], account: FieldAccount) -> Example | None:
    """Removes the fields that it uses."""
    for key in _TOKEN_KEYS:
        if not is_blank(fields.get(key)):
            return _take_tokens(fields, key)
    for key in _CHAT_KEYS:
        if not is_blank(fields.get(key)) and (key == "messages" or _is_messages(fields[key])):
            return _take_chat(fields, [], as_list(fields.pop(key), key), account, is_sharegpt=key != "messages")
    for prompt_key, answer_key in _PAIRS:
        if prompt_key in fields and answer_key in fields:
            return _take_pair(fields, prompt_key, answer_key, account)
    if "text" in fields:
        text = as_text(fields.pop("text"), "text")
        return Completion("", text if text.strip() else "")
    for key in (*_TOKEN_KEYS, *_CHAT_KEYS):
        if key in fields and not is_blank(fields[key]):
            raise ValueError(f'its {key} must be a list of messages, each with "from" and "value".')
        if key in fields:
            return Tokens([], [])
    return None


def _refuse_if_meaningful(key: str, value: Any, example: Example | None) -> None:
    name = key.strip().casefold()
    if name in _MEANINGFUL:
        raise refusal(key, _MEANINGFUL[name])
    if name in _WEIGHTS and not as_flag(value):
        raise refusal(key, "which weighs the whole record, and this trainer weighs all tokens alike")
    if name in _VERDICTS and as_flag(value) is False:
        is_class_number = isinstance(example, Completion) and not example.prompt and str(value).lower() != "false"
        if not is_class_number:
            raise refusal(key, "and it is false, which marks an answer to avoid. Remove such records")


def _is_messages(value: Any) -> bool:
    value = parsed(value)
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and not {"role", "from"}.isdisjoint(str(key).strip().lower() for key in first)


def _take_chat(
    fields: dict[str, Any], context: list[Any], turns: list[Any], account: FieldAccount, is_sharegpt: bool = False
) -> Chat:
    """`context` are messages that come before the turns, and are not trained."""
    context = [*_take_history(fields), *context]
    read = [read_message(message, account) for message in (*context, *turns)]
    messages = [message for message, _ in read]
    trained = [is_trained and index >= len(context) for index, (_, is_trained) in enumerate(read)]
    if not is_blank(system := fields.pop("system", None)):
        first, _ = read_message({"role": "system", "content": system}, account)
        own = [message["content"] for message in messages if message["role"] == "system"]
        if own and first["content"] not in own:
            raise refusal("system", "and another system prompt among its messages")
        if not own:
            messages.insert(0, first)
            trained.insert(0, False)

    tools = []
    for key in ("tools", "functions"):
        if not is_blank(given := fields.pop(key, None)):
            tools += read_tools(given, wraps=is_sharegpt or key == "functions")
    variables = {}
    if not is_blank(given := fields.pop("chat_template_kwargs", None)):
        variables = account.present(as_object(given, "chat_template_kwargs"))
    documents = parsed(fields.get("documents"))
    if isinstance(documents, list) and documents and all(isinstance(one, Mapping) for one in documents):
        variables["documents"] = documents
        del fields["documents"]
    return Chat(messages, trained, tools, variables)


def _take_history(fields: dict[str, Any]) -> list[Any]:
    """Alpaca's earlier exchanges, as messages."""
    given = fields.pop("history", None)
    if is_blank(given):
        return []
    if _is_messages(given):
        return as_list(given, "history")
    messages = []
    for pair in map(parsed, as_list(given, "history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError("its history must be a list of pairs, each a question and its answer.")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def _take_pair(fields: dict[str, Any], prompt_key: str, answer_key: str, account: FieldAccount) -> Example:
    prompt, answer = fields.pop(prompt_key), fields.pop(answer_key)
    if _is_conversational(prompt, answer):
        return _take_chat(fields, _as_messages(prompt, "user"), _as_messages(answer, "assistant"), account)
    paragraphs = [as_text(fields.pop("system", ""), "system")]
    paragraphs += [read_message(message, account)[0]["content"] for message in _take_history(fields)]
    last = as_text(prompt, prompt_key)
    if prompt_key == "instruction":
        paragraphs += [last, as_text(fields.pop("input", ""), "input")]
        last = ""
    before = "".join(f"{paragraph}\n\n" for paragraph in paragraphs if paragraph)
    return Completion(before + last, as_text(answer, answer_key))


def _is_conversational(prompt: Any, answer: Any) -> bool:
    """In a table, both are messages written as JSON. One such text alone is a task about JSON."""
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt.lstrip().startswith("[") and _is_messages(prompt) and _is_messages(answer)
    return any(_is_messages(value) for value in (prompt, answer) if not isinstance(value, str))


def _as_messages(value: Any, role: str) -> list[Any]:
    if not _is_messages(value):
        return [] if isinstance(value, list) and not value else [{"role": role, "content": value}]
    value = parsed(value)
    return value if isinstance(value, list) else [value]


def _take_tokens(fields: dict[str, Any], key: str) -> Tokens:
    ids = _numbers(as_list(fields.pop(key), key))
    given = parsed(fields.pop("labels", None))
    if is_blank(given) and not is_blank(fields.get("label")):
        raise refusal("label", 'beside its tokens. For a classifier, call it "labels"')
    is_class = type(given) is int
    labels = ids if is_blank(given) else _numbers([given] if is_class else as_list(given, "labels"))
    if (ids < 0).any() or (labels[labels != IGNORED] < 0).any():
        raise ValueError(_BAD_NUMBERS)
    if not is_class:
        if len(labels) != len(ids):
            raise ValueError(f"it has {len(ids)} tokens and {len(labels)} labels. Give one for each, not shifted.")
        for name in _LOSS_MASKS:
            labels = np.where(_take_mask(fields, name, len(ids)), labels, IGNORED)
    is_real = _take_mask(fields, "attention_mask", len(ids))
    _take_neutral_inputs(fields, is_real)
    return Tokens(ids[is_real].tolist(), given if is_class else labels[is_real].tolist())


def _take_mask(fields: dict[str, Any], name: str, length: int) -> np.ndarray:
    given = fields.pop(name, None)
    if is_blank(given):
        return np.ones(length, bool)
    mask = as_list(given, name)
    if len(mask) != length or any(value not in (0, 1) for value in mask):
        raise ValueError(f"its {name} must have a 0 or a 1 for each of its {length} tokens.")
    return np.array(mask, bool)


def _take_neutral_inputs(fields: dict[str, Any], is_real: np.ndarray) -> None:
    """Inputs that the model would make by itself are accepted, and other values of them refused."""
    count = int(is_real.sum())
    neutral = {"position_ids": list(range(count)), "token_type_ids": [0] * count, "seq_lengths": [count]}
    for name, expected in neutral.items():
        if is_blank(given := fields.pop(name, None)):
            continue
        values = as_list(given, name)
        if len(values) == len(is_real):
            values = [value for value, is_kept in zip(values, is_real, strict=True) if is_kept]
        if values != expected:
            raise refusal(name, "whose values divide it into parts. Give each part as a record")


def _numbers(values: list[Any]) -> np.ndarray:
    if not all(isinstance(value, int | float | np.integer) for value in values):
        raise ValueError(_BAD_NUMBERS)
    if not all(abs(value) < 2**31 and value == int(value) for value in values):  # a table may write 12 as 12.0
        raise ValueError(_BAD_NUMBERS)
    return np.array(values, np.int64)
