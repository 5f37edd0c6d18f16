"""The requests that the server takes. Any other parameter is refused, unless its value asks for nothing."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from oslo.serving.errors import ApiError

# The values with which OpenAI's other parameters have no effect. Some clients always send them.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "functions": [[]],
    "logprobs": [False],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_calls": [[]],
    "tools": [[]],
    "annotations": [[]],
    "top_logprobs": [0],
}
# These change no answer, whatever their values: they are for OpenAI's billing, logs and caches.
_WITHOUT_EFFECT = frozenset(
    ["metadata", "prediction", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier"]
)
_MOST_STOPS = 16
_MOST_LOGPROBS = 20

Texts = str | list[str] | list[int] | list[list[int]]
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    ignored: ClassVar[frozenset[str]] = frozenset()  # keys that are accepted and not read

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_values(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if "tool_choice" not in cls.model_fields and given.get("tool_choice") == "none":
            given = given | {"tool_choice": None}
        return {key: value for key, value in given.items() if key not in cls.ignored and not _is_neutral(key, value)}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = json.loads(body)
            json.dumps(given, ensure_ascii=False).encode()  # half of a surrogate pair is no text
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError("The body must be a JSON object.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = max(error.errors()[:20], key=lambda fault: len(fault["loc"]))
            place = ".".join(
                str(part)[:80]
                for part in fault["loc"]
                if "[" not in str(part) and part not in ("str", "constrained-str", "NamedToolChoice")
            )
            if fault["type"] == "extra_forbidden":
                raise ApiError(f"This server does not support {place}.", place, code="unsupported_parameter") from None
            raise ApiError(f"{place}: {fault['msg']}.", place) from None


def _is_neutral(key: str, value: Any) -> bool:
    return value is None or any(value == one and type(value) is type(one) for one in _NEUTRAL.get(key, ()))


class ModelRequest(_Strict):
    ignored = _WITHOUT_EFFECT

    model: str | None = None
    user: str | None = None


class StreamOptions(_Strict):
    ignored = frozenset(["include_obfuscation"])

    include_usage: bool = False


class GenerationRequest(ModelRequest):
    """What is left out is as in the model's generation config."""

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    n: int = Field(1, ge=1, le=128)
    seed: int | None = None
    stop: list[Stop] = []
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are not OpenAI's. They have transformers' and vLLM's names.
    top_k: int | None = Field(None, ge=0, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        if isinstance(stop, list) and len(stop) > _MOST_STOPS:
            raise ApiError(f"stop has {len(stop)} strings, and the limit is {_MOST_STOPS}.", "stop")
        return [stop] if isinstance(stop, str) else stop


class CompletionRequest(GenerationRequest):
    prompt: Texts
    echo: bool = False
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOGPROBS)

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError("max_tokens must be at least 1, unless echo asks for the prompt alone.", "max_tokens")
        return self


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Function(_Strict):
    ignored = frozenset(["parsed_arguments"])  # the openai client adds such keys to messages that it sends back

    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(_Strict):
    ignored = frozenset(["index"])

    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(_Strict):
    ignored = frozenset(["parsed"])

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class FunctionName(_Strict):
    name: str


class NamedToolChoice(_Strict):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    body: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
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
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_LOGPROBS)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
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


def _is_function(tool: dict[str, Any]) -> bool:
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        return False
    return isinstance(function.get("name"), str) and isinstance(function.get("parameters") or {}, dict)


class EmbeddingRequest(ModelRequest):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
