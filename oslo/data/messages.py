"""Brings the messages of OpenAI's format and of ShareGPT to the one form that training and serving share.

A message of that form has a `role` and a `content` that is text. It may have `reasoning_content`, and `tool_calls` as
`{"type": "function", "function": {"name", "arguments"}}` with an object for the arguments. Other keys stay as they are.
"""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from oslo.data.fields import FieldAccount, as_flag, as_list, as_object, as_text, is_blank, parsed, refusal

Message = dict[str, Any]

IS_JSON = "content_is_json"  # the key of a tool's message whose result was given as an object or a list
PARTS = "content_parts"  # the key of a message with images: its texts and its images, in their order
_IMAGE_PARTS = ("image", "image_url", "input_image")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose value is the call
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# The keys by which formats choose the turns to train, each with the value that means "train".
_SWITCHES = {"weight": True, "loss": True, "train": True, "training": True, "masked": False}
_PARTIAL_LOSSES = ("loss_scale", "train_detail", "training_detail")
_INCOMPLETE = 'each of its messages needs a "role" and a "content".'


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[bool]  # for each message
    tools: list[dict[str, Any]]
    variables: dict[str, Any]  # for the template, such as enable_thinking


def read_message(given: Any, account: FieldAccount) -> tuple[Message, bool]:
    """The message in the shared form, and whether it is to be trained."""
    if not isinstance(given, Mapping):
        raise ValueError(_INCOMPLETE)
    fields = {key.strip().lower(): value for key, value in account.present(given).items()}
    role = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    if not isinstance(role, str):
        raise ValueError(_INCOMPLETE)
    role = unicodedata.normalize("NFKC", role).strip().rstrip(".:").lower()
    if role in _CALLING_ROLES:
        fields["tool_calls"] = content
        role, content = "assistant", None
    message: Message = {"role": _ROLES.get(role, role)}
    if isinstance(content, str) and not fields:
        message["content"] = content
        return message, message["role"] == "assistant"

    if is_blank(content) and fields.get("refusal"):
        content = fields.pop("refusal")
    _take_reasoning(fields, message)
    _take_calls(fields, message)
    if content is None and len(message) == 1 and not account.unused.intersection(given):
        raise ValueError(_INCOMPLETE)
    if account.ignores("tool_calls") and message.pop("tool_calls", None):  # under another format's name
        account.unused.add("tool_calls")
    _put_content(content, message, account)
    is_trained = _take_switches(fields, message["role"], account)
    for key in (*MEDIA, *_PARTIAL_LOSSES):
        if not is_blank(fields.pop(key, None)):
            raise refusal(key, "in a message, which oslo cannot train on")
    return message | fields, is_trained


def read_tools(given: Any, wraps: bool = False) -> list[dict[str, Any]]:
    """The tools' schemas. With `wraps`, a bare function's gets OpenAI's envelope."""
    given = parsed(given)
    tools = []
    for tool in [given] if isinstance(given, Mapping) else as_list(given, "tools"):
        if callable(tool):
            from transformers.utils import get_json_schema

            tool = get_json_schema(tool)
        tool = as_object(tool, "tool")
        tools.append({"type": "function", "function": tool} if wraps and "function" not in tool else tool)
    return tools


def _take_reasoning(fields: dict[str, Any], message: Message) -> None:
    texts = [as_text(fields.pop(key), key) for key in _REASONING_KEYS if key in fields]
    if len({*texts} - {""}) > 1:
        raise ValueError(f"a message has different texts under {' and '.join(_REASONING_KEYS)}. Keep one.")
    if texts:
        message["reasoning_content"] = max(texts)


def _take_calls(fields: dict[str, Any], message: Message) -> None:
    calls: list[Any] = []
    for key in ("tool_calls", "function_call"):
        given = parsed(fields.pop(key, None))
        if not is_blank(given):
            calls += [given] if isinstance(given, Mapping) else as_list(given, key)
    if calls:
        message["tool_calls"] = [_call(as_object(call, "tool call")) for call in calls]


def _call(given: dict[str, Any]) -> dict[str, Any]:
    call = {key: value for key, value in given.items() if value is not None}
    if "function" in call:
        function = as_object(call.pop("function"), "tool call's function")
    else:
        function = {key: call.pop(key) for key in ("name", "arguments", "parameters") if key in call}
    if not isinstance(function.get("name"), str):
        raise ValueError('each of its tool calls needs a "name".')
    arguments = function.pop("parameters", None) if "arguments" not in function else function["arguments"]
    if is_blank(arguments):
        function["arguments"] = {}
    else:
        # Parsed once more than a table's cell is, for arguments that were encoded twice.
        function["arguments"] = as_object(parsed(arguments), f"arguments for {function['name']!r}")
    return {"type": "function", **call, "function": function}


def _put_content(content: Any, message: Message, account: FieldAccount) -> None:
    if hasattr(content, "tolist"):
        content = content.tolist()
    if content is None:
        message["content"] = ""
    elif message["role"] == "tool" and _is_data(content):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
        message[IS_JSON] = True
    elif isinstance(content, list | tuple | Mapping):
        _put_parts([content] if isinstance(content, Mapping) else content, message, account)
    else:
        message["content"] = as_text(content, "content")


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a value of its own, as against text or a list of content parts."""
    if not isinstance(content, list | tuple):
        return isinstance(content, Mapping | bool)
    kinds = (*_TEXT_PARTS, *MEDIA, "image_url", "input_image", "input_audio")
    return not any(isinstance(part, Mapping) and part.get("type") in kinds for part in content)


def _put_parts(parts: Any, message: Message, account: FieldAccount) -> None:
    texts: list[str] = []
    thoughts: list[str] = []
    images: list[tuple[int, Any]] = []  # each with the number of texts before it
    for part in parts:
        if not isinstance(part, Mapping):
            texts.append(as_text(part, "content"))
            continue
        values = {key: value for key, value in part.items() if value is not None}
        kind = str(values.pop("type", "text" if "text" in values else next(iter(values), "text")))
        if kind not in _TEXT_PARTS and account.ignores(kind):
            account.unused.add(kind)
            continue
        if kind in _IMAGE_PARTS and account.takes_images:
            key = next((key for key in (*_IMAGE_PARTS, "url", "path") if not is_blank(values.get(key))), None)
            images.append((len(texts), values.pop(key) if key else None))
            account.unused.update(name for name, value in values.items() if not is_blank(value))
            continue
        if kind not in (*_TEXT_PARTS, *_REASONING_KEYS):
            raise refusal(kind, "as a part of a message, and this run trains on text alone")
        key = next((key for key in (kind, "text", "content", "value") if key in values), None)
        text = as_text(values.pop(key, None) if key else None, f"{kind} part")
        (texts if kind in _TEXT_PARTS else thoughts).append(text)
        account.unused.update(values)
    message["content"] = "\n".join(texts)
    if images:
        message[PARTS] = [{"type": "text", "text": text} for text in texts]
        for place, image in reversed(images):
            message[PARTS].insert(place, {"type": "image", "image": image})
    if thoughts:
        message["reasoning_content"] = "\n".join(filter(None, [message.get("reasoning_content"), *thoughts]))


def _take_switches(fields: dict[str, Any], role: str, account: FieldAccount) -> bool:
    """Whether the message is trained. Only an assistant's can be."""
    is_trained = role == "assistant"
    for key, trains in _SWITCHES.items():
        value = fields.pop(key, None)
        if is_blank(value):
            continue
        flag = as_flag(value)
        if flag is None:
            raise refusal(key, f"of {value!r} in a message, which must be 0 or 1")
        if flag != trains:
            is_trained = False
        elif role != "assistant":
            account.unused.add(key)
    return is_trained
