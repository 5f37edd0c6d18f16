"""Finds how a model marks its reasoning and its tool calls, as one of transformers' response templates.

A tokenizer may have its own. Otherwise the chat template writes a known call, and the format that reads it back wins.
"""

from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import parse_response

from oslo.data.chat_template import CALL, QUESTION, ChatTemplate

ResponseTemplate = dict[str, Any]

PARSE_ERRORS = (ValueError, LookupError, TypeError, SyntaxError, RecursionError, ArithmeticError)


class Reasoning(NamedTuple):
    """How a model marks its reasoning. A chat template that has the `sign` in its source writes it this way."""

    sign: str
    opening: str
    closing: str
    framing: str | None = None  # a pattern for the markers around its other text, which are dropped


_REASONINGS = [
    Reasoning(  # gpt-oss
        "<|channel|>analysis",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>|<\|start\|>assistant"
        r"|<\|end\|>|<\|return\|>|(?:<\|channel\|>|<\|start\|>)\w{0,16}\Z",
    ),
    Reasoning("<|channel>", "<|channel>thought\n", "<channel|>", r"<turn\|>|<\|tool_response>"),  # Gemma 4
    Reasoning("[THINK]", "[THINK]", "[/THINK]"),  # Mistral
    Reasoning(  # Inkling
        "<|content_thinking|>",
        "<|content_thinking|>",
        "<|end_message|>",
        r"<\|message_model\|>|<\|content_text\|>|<\|end_message\|>",
    ),
    Reasoning(  # Muse
        "to=self", " to=self<|message|>", "<|eom|>", r"<\|start\|>assistant| to=user<\|message\|>|<\|eom\|>"
    ),
    Reasoning("think>", "<think>", "</think>"),
]

_WHOLE_CALL = {"content": "json", "transform": {"type": "function", "function": "{content}"}}
_NAMED_CALL = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
# The model chooses the text, so each pattern must take linear time: `\G` ends the search at the first misfit.
_CALL_FORMATS: list[dict[str, Any]] = [
    # <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    {"open": "<tool_call>", "close": "</tool_call>", **_WHOLE_CALL},
    # <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
    {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>]{1,256})>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"\G\s*+<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*+(?:<parameter=|\Z))"
        },
        **_NAMED_CALL,
    },
    # <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
    {
        "open_pattern": r"<tool_call>(?P<name>[\w.-]+)",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"\G\s*+<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
        },
        **_NAMED_CALL,
    },
    # {"name": "f", "parameters": {"a": 1}}
    {
        "open_pattern": r'\{"name": "(?P<name>[\w.-]+)", "parameters": ',
        "close_pattern": r"\}\s*(?:<\|eo[tm]_id\|>\s*)?\Z",
        "content": "json",
        **_NAMED_CALL,
    },
    # <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>, or with the name first
    {
        "open_pattern": r"(?:<\|channel\|>\w++)? ?to=functions\.(?P<name>[\w.-]++)(?:<\|channel\|>\w++)? ?"
        r"(?:<\|constrain\|>)?\w*+<\|message\|>",
        "close": ["<|call|>", "<|end|>"],
        "content": "json",
        **_NAMED_CALL,
    },
    # <|tool_call>call:f{a:<|"|>text<|"|>}<tool_call|>
    {
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        **_NAMED_CALL,
    },
    # [TOOL_CALLS]f[ARGS]{"a": 1}
    {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])|</s>",
        "content": "json",
        **_NAMED_CALL,
    },
    # <|tool_call_start|>[f(a=1)]<|tool_call_end|>
    {
        "open": "<|tool_call_start|>",
        "close": "<|tool_call_end|>",
        "content": "python-call-list",
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    },
]


def _template(fields: dict[str, Any]) -> ResponseTemplate:
    """For a parser whose prefix has nothing but the start of the answer."""
    return {"start_anchor_pattern": r"\A", "fields": fields}


FORCED_CALL = _template({"tool_calls": _WHOLE_CALL})  # what `grammar.call_grammar` allows


def response_template(
    tokenizer: PreTrainedTokenizerBase, chat_template: ChatTemplate, parses_calls: bool
) -> ResponseTemplate | None:
    """None if answers are plain text. With `parses_calls`, it has the field `tool_calls` only if a format is known."""
    own = getattr(tokenizer, "response_template", None)
    if own and not parses_calls:
        return own | {"fields": {name: field for name, field in own["fields"].items() if name != "tool_calls"}}
    if own and "tool_calls" in own["fields"]:
        return dict(own)

    fields: dict[str, Any] = {}
    content = {}
    if reasoning := reasoning_of(chat_template):
        fields["reasoning_content"] = {"open": reasoning.opening, "close": reasoning.closing}
        content = {"close_pattern": reasoning.framing} if reasoning.framing else {}
    if parses_calls:
        # The text after the question, since a system prompt may show the format too.
        written = (chat_template.probe([QUESTION, CALL]) or "").rpartition(QUESTION["content"])[2]
        known = [field for field in _CALL_FORMATS if _reads_back(field, written)]
        if known:
            fields["tool_calls"] = known[0] | {"repeats": True}
    return _template(fields | {"content": content}) if fields else None


def reasoning_of(chat_template: ChatTemplate) -> Reasoning | None:
    return next((reasoning for reasoning in _REASONINGS if reasoning.sign in chat_template.source), None)


def is_derived(template: ResponseTemplate) -> bool:
    """As against the tokenizer's own, which finds the start of the answer in the whole prompt."""
    return template.get("start_anchor_pattern") == r"\A"


def _reads_back(field: dict[str, Any], written: str) -> bool:
    try:
        found = parse_response(written, _template({"tool_calls": field}), prefix="")["tool_calls"]
        call = found[0] if isinstance(found, list) else found
    except PARSE_ERRORS:
        return False
    return bool(call["function"] == CALL["tool_calls"][0]["function"])
