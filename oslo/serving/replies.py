"""The bodies of answers, whole and streamed, with their log-probabilities, in OpenAI's shapes."""

import base64
import codecs
import functools
import json
import re
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from oslo.inference.request import Logprob
from oslo.serving.answer import Delta, PlacedLogprob
from oslo.serving.errors import ApiError
from oslo.serving.message_parser import ToolCall
from oslo.serving.protocol import GenerationRequest
from oslo.serving.text import decode

JsonBody = dict[str, Any]

_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # in a byte-level vocabulary


class LogprobWriter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)  # after which a token keeps its leading space
        self._anchor_text = decode(tokenizer, self._anchor)
        self._bytes = functools.cache(self._find_bytes)

    def for_chat(self, logprobs: Sequence[PlacedLogprob]) -> dict[str, Any]:
        content = []
        for logprob, _ in logprobs:
            top = [self._chat_entry(token, value) for token, value in logprob.top]
            content.append(self._chat_entry(logprob.token, logprob.value) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def for_completion(self, logprobs: Sequence[PlacedLogprob], echo: str) -> dict[str, list[Any]]:
        """`echo` is any text that comes before the answer's."""
        return {
            "tokens": [self._name(logprob.token) for logprob, _ in logprobs],
            "token_logprobs": [logprob.value for logprob, _ in logprobs],
            "top_logprobs": [self._top(logprob) for logprob, _ in logprobs],
            "text_offset": [len(echo) + offset for _, offset in logprobs],
        }

    def for_prompt(self, prompt: list[int], logprobs: Sequence[Logprob], echo: str) -> dict[str, list[Any]]:
        """As for a completion. Nothing predicts the first token, so it has no log-probability."""
        return {
            "tokens": [self._name(token) for token in prompt],
            "token_logprobs": [None, *(logprob.value for logprob in logprobs)],
            "top_logprobs": [None, *map(self._top, logprobs)],
            "text_offset": self._offsets(prompt, echo),
        }

    def _chat_entry(self, token: int, value: float) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": value, "bytes": list(self._bytes(token))}

    def _top(self, logprob: Logprob) -> dict[str, float]:
        """The alternatives and the token itself. Of tokens that are spelled alike, the likeliest counts."""
        top: dict[str, float] = {}
        for token, value in [*logprob.top, (logprob.token, logprob.value)]:
            top.setdefault(self._name(token), value)
        return top

    def _offsets(self, tokens: list[int], text: str) -> list[int]:
        """A token that is not in the text, such as one that the tokenizer has added, takes no room."""
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        offsets = [0]
        for token in tokens:
            piece = characters.decode(self._bytes(token))
            found = next((one for one in (piece, piece.lstrip()) if text.startswith(one, offsets[-1])), "")
            offsets.append(offsets[-1] + len(found))
        return offsets[:-1]

    def _name(self, token: int) -> str:
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))

    def _find_bytes(self, token: int) -> bytes:
        text = decode(self._tokenizer, [*self._anchor, token]).removeprefix(self._anchor_text)
        if "\ufffd" not in text:
            return text.encode()
        piece = str(self._tokenizer.convert_ids_to_tokens(token))
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if set(piece) <= _BYTE_OF_LETTER.keys():
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()


def event(body: JsonBody) -> str:
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"


class Usage(NamedTuple):
    """Counts of tokens."""

    prompt: int
    completion: int
    cached: int = 0  # of the prompt's
    reasoning: int = 0  # of the completion's


class Reply(Protocol):
    """Takes the pieces of a request's answers: by `collect` for a whole body, or by `chunk` for a stream."""

    def collect(self, index: int, delta: Delta) -> None: ...

    def whole(self, usage: Usage) -> JsonBody: ...

    def chunk(self, index: int, delta: Delta) -> str: ...

    def ending(self, usage: Usage) -> str: ...

    def failure(self, error: ApiError) -> str:
        """Ends a stream in place of `ending`."""


class _ChoicesReply:
    """`logprobs` is None unless the request asks for them."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, asked: GenerationRequest, logprobs: LogprobWriter | None) -> None:
        self._asked = asked
        self._logprobs = logprobs
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._begun: set[int] = set()  # the choices of which something has been sent
        self._answers: defaultdict[int, Delta] = defaultdict(Delta)

    def collect(self, index: int, delta: Delta) -> None:
        self._answers[index].extend(delta)

    def whole(self, usage: Usage) -> JsonBody:
        head = self._head | self._first_fields()
        choices = [self._choice(index, self._answers[index], is_whole=True) for index in sorted(self._answers)]
        return head | {"object": self.whole_object, "choices": choices, "usage": _usage_body(usage)}

    def chunk(self, index: int, delta: Delta) -> str:
        head = self._head if self._begun else self._head | self._first_fields()
        return event(head | {"object": self.chunk_object, "choices": [self._choice(index, delta, is_whole=False)]})

    def ending(self, usage: Usage) -> str:
        counts = self._head | {"object": self.chunk_object, "choices": [], "usage": _usage_body(usage)}
        return (event(counts) if self._asked.stream_options.include_usage else "") + "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return event(error.body)

    def _choice(self, index: int, delta: Delta, is_whole: bool) -> JsonBody:
        fields = self._fields(index, delta, is_whole)
        if self._asked.return_token_ids:
            fields["token_ids"] = delta.tokens
        self._begun.add(index)
        return {"index": index, **fields, "finish_reason": delta.finish_reason}

    def _first_fields(self) -> JsonBody:
        """Those of a whole body, or of a stream's first chunk."""
        return {}

    def _fields(self, index: int, delta: Delta, is_whole: bool) -> JsonBody:
        raise NotImplementedError


def _usage_body(usage: Usage) -> JsonBody:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }


class ChatReply(_ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, asked: GenerationRequest, logprobs: LogprobWriter | None, prompt: list[int]) -> None:
        super().__init__(model, asked, logprobs)
        self._prompt = prompt
        self._calls_sent: Counter[int] = Counter()  # by choice

    def _first_fields(self) -> JsonBody:
        return {"prompt_token_ids": self._prompt} if self._asked.return_token_ids else {}

    def _fields(self, index: int, delta: Delta, is_whole: bool) -> JsonBody:
        message: JsonBody = {} if index in self._begun else {"role": "assistant"}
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


def _call_body(call: ToolCall) -> JsonBody:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class Echo(NamedTuple):
    """A choice's prompt, and the text of it that goes before the answer."""

    prompt: list[int]
    text: str


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, model: str, asked: GenerationRequest, logprobs: LogprobWriter | None, echoes: Sequence[Echo]
    ) -> None:
        super().__init__(model, asked, logprobs)
        self._echoes = echoes

    def _fields(self, index: int, delta: Delta, is_whole: bool) -> JsonBody:
        echo = self._echoes[index]
        fields: JsonBody = {"text": delta.text if index in self._begun else echo.text + delta.text}
        if self._asked.return_token_ids and index not in self._begun:
            fields["prompt_token_ids"] = echo.prompt
        if self._logprobs is None:
            return fields | {"logprobs": None}
        logprobs = self._logprobs.for_completion(delta.logprobs, echo.text)
        if delta.prompt_logprobs is not None:
            before = self._logprobs.for_prompt(echo.prompt, delta.prompt_logprobs, echo.text)
            logprobs = {name: before[name] + values for name, values in logprobs.items()}
        return fields | {"logprobs": logprobs}


def embeddings(model: str, vectors: np.ndarray, encoding: str, tokens: int) -> JsonBody:
    def encoded(vector: np.ndarray) -> list[float] | str:
        return vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()

    data = [{"object": "embedding", "index": index, "embedding": encoded(one)} for index, one in enumerate(vectors)]
    return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
