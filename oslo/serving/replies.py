"""The bodies of answers, whole and streamed, in OpenAI's shape."""

import base64
import json
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from oslo.serving.answer import Delta
from oslo.serving.logprobs import LogprobWriter
from oslo.serving.message_parser import ToolCall

Body = dict[str, Any]


def event(body: Body) -> str:
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"


def usage(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class Reply:
    """`logprobs` is None unless the request asks for them."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, logprobs: LogprobWriter | None) -> None:
        self._logprobs = logprobs
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._begun: set[int] = set()  # the choices of which something has been sent

    def whole(self, answers: Sequence[Delta], counts: dict[str, int]) -> Body:
        choices = [self._choice(index, answer, is_whole=True) for index, answer in enumerate(answers)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": counts}

    def chunk(self, index: int, delta: Delta) -> str:
        choice = self._choice(index, delta, is_whole=False)
        return event(self._head | {"object": self.chunk_object, "choices": [choice]})

    def usage_chunk(self, counts: dict[str, int]) -> str:
        return event(self._head | {"object": self.chunk_object, "choices": [], "usage": counts})

    def _choice(self, index: int, delta: Delta, is_whole: bool) -> Body:
        fields = self._fields(index, delta, is_whole)
        self._begun.add(index)
        return {"index": index, **fields, "finish_reason": delta.finish_reason}

    def _fields(self, index: int, delta: Delta, is_whole: bool) -> Body:
        raise NotImplementedError


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, logprobs: LogprobWriter | None) -> None:
        super().__init__(model, logprobs)
        self._calls_sent: Counter[int] = Counter()  # by choice

    def _fields(self, index: int, delta: Delta, is_whole: bool) -> Body:
        message: Body = {} if index in self._begun else {"role": "assistant"}
        message["content"] = None if delta.tool_calls and not delta.text else delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        calls = [_call_body(call) for call in delta.tool_calls]
        if calls and not is_whole:
            calls = [{"index": number, **call} for number, call in enumerate(calls, self._calls_sent[index])]
            self._calls_sent[index] += len(calls)
        if calls:
            message["tool_calls"] = calls
        logprobs = self._logprobs.for_chat(delta.logprobs) if self._logprobs else None
        return {"message" if is_whole else "delta": message, "logprobs": logprobs}


def _call_body(call: ToolCall) -> Body:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class Echo(NamedTuple):
    """A choice's prompt, and the text of it that goes before the answer."""

    prompt: list[int]
    text: str


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: str, logprobs: LogprobWriter | None, echoes: Sequence[Echo]) -> None:
        super().__init__(model, logprobs)
        self._echoes = echoes

    def _fields(self, index: int, delta: Delta, is_whole: bool) -> Body:
        echo = self._echoes[index]
        text = delta.text if index in self._begun else echo.text + delta.text
        if self._logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs = self._logprobs.for_completion(delta.logprobs, echo.text)
        if delta.prompt_logprobs is not None:
            before = self._logprobs.for_prompt(echo.prompt, delta.prompt_logprobs, echo.text)
            logprobs = {name: before[name] + values for name, values in logprobs.items()}
        return {"text": text, "logprobs": logprobs}


def embeddings(model: str, vectors: np.ndarray, encoding: str, tokens: int) -> Body:
    def encoded(vector: np.ndarray) -> list[float] | str:
        return vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()

    data = [{"object": "embedding", "index": index, "embedding": encoded(one)} for index, one in enumerate(vectors)]
    return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
