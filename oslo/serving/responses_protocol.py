"""A request to /v1/responses, and the chat request that it comes to."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from oslo.serving import protocol
from oslo.serving.errors import ApiError
from oslo.serving.protocol import ChatRequest, ItemList, Name, SamplingRequest, Strict

JsonFields = dict[str, Any]

_NEED_STATE = ("previous_response_id", "conversation", "prompt", "store", "background")
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_SYSTEM_ROLES = ("system", "developer")
_LOGPROBS = "message.output_text.logprobs"
_OWN_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


@contextmanager
def with_own_names() -> Iterator[None]:
    """Makes an error about a chat request's field name the one that the client has sent."""
    try:
        yield
    except ApiError as error:
        field = (error.param or "").partition(".")[0]
        if field not in _OWN_NAMES:
            raise
        message = re.sub(rf"^(The )?{field}\b", rf"\g<1>{_OWN_NAMES[field]}", str(error))
        raise ApiError(message, _OWN_NAMES[field], error.status, error.code) from None


def _unsupported(message: str, param: str) -> ApiError:
    return ApiError(message, param, code="unsupported_parameter")


class ContentPart(Strict):
    ignored = frozenset(["annotations", "logprobs", "parsed", "prompt_cache_breakpoint"])

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _from_refusal(cls, given: Any) -> Any:
        match given:
            case {"type": "refusal", "refusal": text}:
                return {"type": "output_text", "text": text}
        return given


def _text_of(content: str | list[ContentPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class _Item(Strict):
    ignored = frozenset(["id", "status", "phase", "parsed_arguments", "encrypted_content"])
    neutral: ClassVar = {"async": [False], "caller": [{"type": "direct"}]}
    most_items: ClassVar = dict.fromkeys(["content", "output", "summary"], protocol.MOST_ITEMS["content"])


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | ItemList[ContentPart]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: ItemList[ContentPart] = Field([])
    summary: ItemList[ContentPart] = Field([])


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: Name
    name: Name
    arguments: str


class CallOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: Name | None = None
    name: Name | None = None
    output: str | ItemList[ContentPart]


def _item_type(given: Any) -> str:
    if not isinstance(given, dict):
        return "message"
    is_bare_id = "id" in given and "role" not in given
    kind = given.get("type") or ("item_reference" if is_bare_id else "message")
    if kind == "item_reference":
        raise _unsupported("This server stores no items. Send the item itself in place of its id.", "input")
    if kind not in _ITEM_TYPES:
        raise _unsupported(f"An item of input must be of one of the types {', '.join(_ITEM_TYPES)}.", "input")
    return str(kind)


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")],
    Discriminator(_item_type),
]


class FunctionTool(Strict):
    ignored = frozenset(["output_schema"])
    neutral: ClassVar = {"allowed_callers": [["direct"]], "async": [False], "defer_loading": [False]}

    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: JsonFields | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_function(cls, given: Any) -> Any:
        match given:
            case {"type": str(kind)} if kind != "function":
                raise _unsupported(
                    f"This server has no {kind[:80]} tool. It takes only functions, which you run.", "tools"
                )
        return given

    def for_chat(self) -> JsonFields:
        return {"type": "function", "function": self.model_dump(exclude={"type", "strict"}, exclude_none=True)}


class FunctionChoice(Strict):
    type: Literal["function"]
    name: Name

    def for_chat(self) -> JsonFields:
        return {"type": "function", "function": {"name": self.name}}


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: ItemList[FunctionTool]

    def for_chat(self) -> JsonFields:
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


class TextFormat(protocol.JsonSchema):
    type: Literal["text", "json_object", "json_schema"]

    def for_chat(self) -> JsonFields:
        if (self.type == "json_schema") != ("body" in self.model_fields_set):
            raise ApiError('text.format has a schema if, and only if, its type is "json_schema".', "text.format")
        return {"type": self.type} | ({"json_schema": {"schema": self.body}} if self.type == "json_schema" else {})

    def as_given(self) -> JsonFields:
        if self.type != "json_schema":
            return {"type": self.type}
        return {"name": "response"} | self.model_dump(by_alias=True, exclude_none=True)


class TextOptions(Strict):
    format: TextFormat = TextFormat.checked({"type": "text"})


class ReasoningOptions(Strict):
    # With "auto", the summary is the most detailed that the model has, which is none.
    neutral: ClassVar = {"context": ["auto"], "generate_summary": ["auto"], "mode": ["standard"], "summary": ["auto"]}

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class CacheOptions(Strict):
    ignored = frozenset(["comparison_response_id", "mode", "ttl"])
    neutral: ClassVar = {"prewarm": [False]}


class ResponsesRequest(SamplingRequest):
    # `max_tool_calls` counts only the calls of hosted tools.
    ignored = SamplingRequest.ignored - {"metadata", "prompt_cache_options"} | frozenset(
        ["access_programs", "background_options", "image", "max_tool_calls", "storage_routing"]
    )
    neutral: ClassVar = {"background": [False], "context_management": [[]], "store": [False]}
    most_items: ClassVar = protocol.MOST_ITEMS | {"input": protocol.MOST_ITEMS["messages"]}

    input: ItemList[InputItem] = Field([])
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: ItemList[FunctionTool] = Field([])
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[FunctionChoice | AllowedChoice, Discriminator("type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: ItemList[str] = Field([])  # all but the log-probabilities are parts of items that this server never makes
    top_logprobs: int = Field(0, ge=0, le=protocol.MOST_LOGPROBS)
    truncation: Literal["auto", "disabled"] = "disabled"  # either way, an input that does not fit is refused
    metadata: dict[str, str] = Field({}, max_length=16)
    prompt_cache_options: CacheOptions = CacheOptions()
    chat_template_kwargs: JsonFields = Field({})

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, given: JsonFields) -> JsonFields:
        for name in _NEED_STATE:
            if given.get(name):
                raise _unsupported(f"This server stores nothing. Leave out {name}, and send all turns as input.", name)
        return given

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def as_chat(self) -> ChatRequest:
        items = self.input
        if self.instructions:
            items = [MessageItem(role="system", content=self.instructions), *items]
        if not items:
            raise ApiError("Give input or instructions.", "input")
        chat = self.model_dump(include=set(SamplingRequest.model_fields), exclude_unset=True)
        chat |= {
            "messages": _messages(items),
            "max_tokens": self.max_output_tokens,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
            "logprobs": _LOGPROBS in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return ChatRequest.checked(chat)

    def settings(self) -> JsonFields:
        """The fields that a response repeats."""
        repeated = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "reasoning"}
        repeated |= {"top_logprobs", "metadata", "prompt_cache_key", "user"}
        fixed = {"background": False, "previous_response_id": None, "truncation": "disabled"}
        return self.model_dump(include=repeated) | fixed | {"text": {"format": self.text.format.as_given()}}


def _messages(items: list[InputItem]) -> list[JsonFields]:
    """Most templates take one system message, and an assistant's reasoning, text and calls as one."""
    opening = list(
        itertools.takewhile(lambda item: isinstance(item, MessageItem) and item.role in _SYSTEM_ROLES, items)
    )
    system = "\n\n".join(_text_of(item.content) for item in opening if isinstance(item, MessageItem))
    messages: list[JsonFields] = [{"role": "system", "content": system}] if opening else []
    names: dict[str, str] = {}  # of the functions, by call
    previous = None
    for item in items[len(opening) :]:
        if isinstance(item, CallOutputItem):
            messages.append(_tool_message(item, names))
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _text_of(item.content)})
        else:
            is_next_message = isinstance(item, MessageItem) and isinstance(previous, MessageItem)
            if is_next_message or not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            _add_to_turn(messages[-1], item)
        if isinstance(item, CallItem):
            names[item.call_id] = item.name
        previous = item
    return messages


def _add_to_turn(turn: JsonFields, item: MessageItem | ReasoningItem | CallItem) -> None:
    if isinstance(item, CallItem):
        function = {"name": item.name, "arguments": item.arguments}
        turn.setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
    elif isinstance(item, MessageItem):
        turn.setdefault("content", []).append({"type": "text", "text": _text_of(item.content)})
    elif text := _text_of(item.content or item.summary):
        turn["reasoning_content"] = "\n".join(filter(None, [turn.get("reasoning_content"), text]))


def _tool_message(item: CallOutputItem, names: dict[str, str]) -> JsonFields:
    name = item.name if item.call_id is None else names.get(item.call_id)
    if name is None:
        advice = "This server stores nothing, so send the call too."
        raise ApiError(f"No function_call with the call_id {item.call_id!r} comes before its output. {advice}", "input")
    return {"role": "tool", "content": _text_of(item.output), "name": name, "tool_call_id": item.call_id}
