"""The requests that the server takes. Any other parameter is refused, unless its value asks for nothing."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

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
    "tool_choice": ["none"],
    "tools": [[]],
    "annotations": [[]],
    "top_logprobs": [0],
}
Texts = str | list[str] | list[int] | list[list[int]]
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_values(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if not _is_neutral(key, value)}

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
                if "[" not in str(part) and part not in ("str", "constrained-str")
            )
            if fault["type"] == "extra_forbidden":
                raise ApiError(f"This server does not support {place}.", place, code="unsupported_parameter") from None
            raise ApiError(f"{place}: {fault['msg']}.", place) from None


def _is_neutral(key: str, value: Any) -> bool:
    return value is None or any(value == one and type(value) is type(one) for one in _NEUTRAL.get(key, ()))


class Request(_Strict):
    model: str | None = None
    user: str | None = None


class StreamOptions(_Strict):
    include_usage: bool = False


class GenerationRequest(Request):
    """What is left out is as in the model's generation config."""

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    n: int = Field(1, ge=1, le=128)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These two are transformers' and not OpenAI's.
    top_k: int | None = Field(None, ge=0, lt=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


class CompletionRequest(GenerationRequest):
    prompt: Texts
    echo: bool = False


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Function(_Strict):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(_Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] = []

    @model_validator(mode="before")
    @classmethod
    def _asks_for_no_calls(cls, given: Any) -> Any:
        """An answer is text, from which no calls are parsed. The model can still be shown the tools."""
        if isinstance(given, dict) and given.get("tools") and given.get("tool_choice") != "none":
            message = 'This server does not support tools, unless tool_choice is "none": its answers are text.'
            raise ApiError(message, "tools", code="unsupported_parameter")
        return given


class EmbeddingRequest(Request):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
