"""The requests that the server takes. Any other parameter is refused, unless its value asks for nothing."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from oslo.serving.errors import ApiError

# The values with which OpenAI's other parameters have no effect. Some clients always send them.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logprobs": [False],
    "modalities": [["text"], []],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_calls": [[]],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
}
# These change no answer, whatever their values: they are for OpenAI's billing, logs and caches.
_WITHOUT_EFFECT = frozenset(
    ["metadata", "prediction", "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier"]
)
# Checked before any item is looked at.
MOST_ITEMS = {"messages": 4096, "stop": 16}
MOST_ITEMS |= dict.fromkeys(["content", "tools", "tool_calls", "logit_bias", "stop_token_ids"], 1024)
MOST_VARIABLE_CHARACTERS = 2**26  # of `chat_template_kwargs` times the messages, for each of which they may be written
MOST_LEVELS = 128
MOST_VALUES = 200_000
MOST_LOGPROBS = 20
_UNION_LABELS = ("str", "constrained-str", "NamedToolChoice")  # which pydantic puts in the place of a fault

T = TypeVar("T")
ItemList = Annotated[list[T], Field(fail_fast=True)]  # or each wrong item would cost an error of its own
Texts = str | ItemList[str] | ItemList[int] | ItemList[ItemList[int]]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Name = Annotated[str, Field(max_length=256)]  # a template may repeat one


def read_object(text: str | bytes, name: str, param: str | None = None) -> dict[str, Any]:
    """`name` says in an error what the text is."""
    try:
        given = json.loads(text)
        json.dumps(given, ensure_ascii=False).encode()  # half of a surrogate pair is no text
    except RecursionError:
        raise ApiError(f"{name} is not valid JSON of at most {MOST_LEVELS} levels.", param) from None
    except ValueError as error:
        raise ApiError(f"{name} is not valid JSON: {error}", param) from None
    if not isinstance(given, dict):
        raise ApiError(f"{name} must be a JSON object.", param)
    return given


def check_size(request: dict[str, Any]) -> None:
    """Raises unless the request is within the limits that keep all later work on it small."""
    level: list[Any] = [request]
    values = 0
    for _ in range(MOST_LEVELS):
        values += sum(map(len, level))
        if values > MOST_VALUES:
            raise ApiError(f"The body has too many values: the limit is {MOST_VALUES}, besides a prompt's tokens.")
        level = [child for parent in level for child in _children(parent) if isinstance(child, dict | list)]
        if not level:
            return
    raise ApiError(f"The body is nested too deep: the limit is {MOST_LEVELS} levels.")


def _children(parent: dict[str, Any] | list[Any]) -> Iterable[object]:
    return parent.values() if isinstance(parent, dict) else parent


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    ignored: ClassVar[frozenset[str]] = frozenset()  # keys that are accepted and not read
    neutral: ClassVar[dict[str, list[Any]]] = _NEUTRAL
    most_items: ClassVar[dict[str, int]] = MOST_ITEMS
    token_field: ClassVar[str | None] = None  # may hold flat lists of tokens, which the context limits

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_values(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if "tool_choice" not in cls.model_fields and given.get("tool_choice") == "none":
            given = given | {"tool_choice": None}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        kept: dict[str, Any] = {}
        for key, value in given.items():
            if key in cls.ignored or _is_neutral(value, cls.neutral.get(key, ())):
                continue
            if key not in known and kept.keys() - known:  # one error is enough
                continue
            if isinstance(value, list | dict) and len(value) > cls.most_items.get(key, len(value)):
                items = "strings" if key == "stop" else "items"
                raise ApiError(f"{key} has {len(value)} {items}, and the limit is {cls.most_items[key]}.", key)
            kept[key] = value
        return kept

    @classmethod
    def parse(cls, body: bytes) -> Self:
        given = read_object(body, "The body")
        check_size({key: value for key, value in given.items() if key != cls.token_field})
        return cls.checked(given)

    @classmethod
    def checked(cls, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
            place = ".".join(
                str(part)[:80] for part in fault["loc"] if "[" not in str(part) and part not in _UNION_LABELS
            )
            if fault["type"] == "extra_forbidden":
                raise ApiError(f"This server does not support {place}.", place, code="unsupported_parameter") from None
            raise ApiError(f"{place}: {fault['msg']}.", place) from None


def _is_neutral(value: Any, neutral: Iterable[object]) -> bool:
    return value is None or any(value == one and type(value) is type(one) for one in neutral)


class ModelRequest(Strict):
    ignored = _WITHOUT_EFFECT

    model: str | None = None
    user: str | None = None
    prompt_cache_key: str | None = Field(default=None, max_length=1024)


class StreamOptions(Strict):
    ignored = frozenset(["include_obfuscation"])

    include_usage: bool = False


class SamplingRequest(ModelRequest):
    """What is left out is as in the model's generation config."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: list[Stop] = []
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are not OpenAI's. They have transformers' and vLLM's names.
    top_k: int | None = Field(None, ge=0, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False
    stop_token_ids: ItemList[int] = []
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class GenerationRequest(SamplingRequest):
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=128)


class CompletionRequest(GenerationRequest):
    token_field = "prompt"

    prompt: Texts
    echo: bool = False
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError("max_tokens must be at least 1, unless echo asks for the prompt alone.", "max_tokens")
        return self

    @model_validator(mode="before")
    @classmethod
    def _without_idle_best_of(cls, given: Any) -> Any:
        """The best n of n answers are all of them."""
        if isinstance(given, dict) and given.get("best_of") == given.get("n"):
            return given | {"best_of": None}
        return given


class TextPart(Strict):
    ignored = frozenset(["prompt_cache_breakpoint"])  # every whole block is cached

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _from_refusal(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") == "refusal":
            return {"type": "text", "text": given.get("refusal")}
        return given


class Function(Strict):
    ignored = frozenset(["parsed_arguments"])  # the openai client adds such keys to messages that it sends back

    name: Name
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        arguments = read_object(given.strip() or "{}", "The text of a call's arguments", "messages")
        check_size({"arguments": arguments})
        return arguments


class PastToolCall(Strict):
    ignored = frozenset(["index"])

    id: Name | None = None
    type: Literal["function"] = "function"
    function: Function


class ChatMessage(Strict):
    ignored = frozenset(["parsed", "annotations"])

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | ItemList[TextPart] | None = None
    refusal: str | None = None
    name: Name | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: ItemList[PastToolCall] | None = None
    tool_call_id: Name | None = None
    function_call: Function | None = None

    def as_record(self) -> dict[str, Any]:
        """As a training record would have it. A refusal is what the assistant has said."""
        record = self.model_dump(exclude_unset=True, exclude={"refusal"})
        if self.role in ("assistant", "function") and not self.content:
            record["content"] = self.refusal or ""
        return record


class FunctionName(Strict):
    name: str


class NamedToolChoice(Strict):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    body: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @property
    def answer_schema(self) -> dict[str, Any]:
        return self.json_schema.body if self.json_schema else {"type": "object"}

    @model_validator(mode="after")
    def _has_schema_if_named(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError('response_format has a json_schema if, and only if, that is its "type".', "response_format")
        return self


class ChatRequest(GenerationRequest):
    messages: ItemList[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: ItemList[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    reasoning_effort: Name | None = None
    # These have the names that `apply_chat_template` and vLLM give them.
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def may_call(self) -> bool:
        """Whether the model decides if it calls a tool."""
        return bool(self.tools) and self.tool_choice == "auto"

    @property
    def forced_functions(self) -> list[dict[str, Any]]:
        """Those of which the answer must call one."""
        if isinstance(self.tool_choice, NamedToolChoice):
            name = self.tool_choice.function.name
            return [tool["function"] for tool in self.tools if tool["function"]["name"] == name]
        return [tool["function"] for tool in self.tools] if self.tool_choice == "required" else []

    @model_validator(mode="before")
    @classmethod
    def _with_allowed_tools_alone(cls, given: Any) -> Any:
        """For the `tool_choice` that names some of the tools, and how to choose among those."""
        match given:
            case {
                "tools": list(tools),
                "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}},
            }:
                names = set(map(_function_name, allowed))
                if None in names or not names.issubset(map(_function_name, tools)):
                    raise ApiError("tool_choice allows a function that is not among the tools.", "tool_choice")
                return given | {"tools": [tool for tool in tools if _function_name(tool) in names], "tool_choice": mode}
        return given

    @model_validator(mode="after")
    def _has_small_variables(self) -> Self:
        most = MOST_VARIABLE_CHARACTERS // len(self.messages)
        if len(json.dumps(self.chat_template_kwargs, ensure_ascii=False)) > most:
            message = f"chat_template_kwargs is too long: with this many messages, the limit is {most} characters."
            raise ApiError(message, "chat_template_kwargs")
        return self

    @model_validator(mode="after")
    def _has_usable_tools(self) -> Self:
        if self.tool_choice == "none":
            return self
        if not all(map(_is_function, self.tools)):
            raise ApiError('Each tool must be {"type": "function", "function": {"name", "parameters"}}.', "tools")
        if self.tool_choice != "auto" and not self.forced_functions:
            raise ApiError("tool_choice asks for a function that is not among the tools.", "tool_choice")
        if self.may_call and self.response_format is not None:
            message = 'response_format would rule out all tool calls. Leave it out, or set tool_choice to "none".'
            raise ApiError(message, "response_format", code="unsupported_parameter")
        return self

    @model_validator(mode="after")
    def _has_no_contradiction(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if not self.continue_final_message:
            return self
        if self.add_generation_prompt or self.response_format is not None or self.forced_functions:
            message = "add_generation_prompt, response_format and a forced tool each start a new message."
            raise ApiError(f"continue_final_message cannot be used here: {message}", "continue_final_message")
        return self


def _function_name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} if tool.get("type", "function") == "function":
            return name
    return None


def _is_function(tool: dict[str, Any]) -> bool:
    return _function_name(tool) is not None and isinstance(tool["function"].get("parameters") or {}, dict)


class EmbeddingRequest(ModelRequest):
    token_field = "input"

    input: Texts
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
