"""The bodies of answers, whole and streamed, in OpenAI's shape."""

import base64
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

import numpy as np


def event(body: Any) -> str:
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"


def usage(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class Reply:
    def __init__(self, model: str, is_chat: bool) -> None:
        self._is_chat, self._begun = is_chat, set[int]()
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def _choice(self, index: int, text: str, reason: str | None, key: str) -> dict[str, Any]:
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        content: dict[str, Any] = {key: role | {"content": text}} if self._is_chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def whole(self, texts: Sequence[str], reasons: Sequence[str | None], counts: dict[str, int]) -> dict[str, Any]:
        choices = [self._choice(index, text, reasons[index], "message") for index, text in enumerate(texts)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": counts}

    def chunk(self, index: int, text: str, reason: str | None) -> str:
        return self._event([self._choice(index, text, reason, "delta")])

    def usage_chunk(self, counts: dict[str, int]) -> str:
        return self._event([], usage=counts)

    def _event(self, choices: list[Any], **more: Any) -> str:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return event(self._head | {"object": kind, "choices": choices, **more})


def embeddings(model: str, vectors: np.ndarray, encoding: str, tokens: int) -> dict[str, Any]:
    def encoded(vector: np.ndarray) -> Any:
        return vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()

    data = [{"object": "embedding", "index": index, "embedding": encoded(one)} for index, one in enumerate(vectors)]
    return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
