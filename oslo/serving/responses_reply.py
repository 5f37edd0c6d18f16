"""The reply of /v1/responses: its output items, and the events that stream them."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from oslo.inference.request import Request
from oslo.serving.answer import Delta, PlacedLogprob
from oslo.serving.errors import ApiError
from oslo.serving.message_parser import ToolCall
from oslo.serving.replies import JsonBody, LogprobWriter, Usage, event
from oslo.serving.responses_protocol import ResponsesRequest

ResponseEvent = tuple[str, JsonBody]  # a type, and the fields besides that and the sequence number


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass
class _TextItem:
    """A message or a piece of reasoning, which has one part."""

    is_reasoning: bool
    id: str
    index: int  # in the output
    text: str = ""
    logprobs: list[JsonBody] = field(default_factory=list)

    def opened(self) -> Iterator[ResponseEvent]:
        yield "response.output_item.added", {"output_index": self.index, "item": self.body("in_progress")}
        yield "response.content_part.added", self._place() | {"part": self._part()}

    def extended(self, text: str, logprobs: list[JsonBody]) -> ResponseEvent:
        self.text += text
        self.logprobs += logprobs
        return self._text_event("delta", {"delta": text}, logprobs)

    def closed(self, status: str) -> Iterator[ResponseEvent]:
        yield self._text_event("done", {"text": self.text}, self.logprobs)
        yield "response.content_part.done", self._place() | {"part": self._part()}
        yield "response.output_item.done", {"output_index": self.index, "item": self.body(status)}

    def body(self, status: str) -> JsonBody:
        own = {"type": "reasoning", "summary": []} if self.is_reasoning else {"type": "message", "role": "assistant"}
        return {"id": self.id, **own, "status": status, "content": [] if status == "in_progress" else [self._part()]}

    def _part(self) -> JsonBody:
        if self.is_reasoning:
            return {"type": "reasoning_text", "text": self.text}
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": list(self.logprobs)}

    def _place(self) -> JsonBody:
        return {"item_id": self.id, "output_index": self.index, "content_index": 0}

    def _text_event(self, stage: str, fields: JsonBody, logprobs: list[JsonBody]) -> ResponseEvent:
        if self.is_reasoning:
            return f"response.reasoning_text.{stage}", self._place() | fields
        return f"response.output_text.{stage}", self._place() | fields | {"logprobs": list(map(_brief, logprobs))}


def _brief(logprob: JsonBody) -> JsonBody:
    """An event's log-probabilities have no bytes."""
    top = [{"token": one["token"], "logprob": one["logprob"]} for one in logprob["top_logprobs"]]
    return {"token": logprob["token"], "logprob": logprob["logprob"], "top_logprobs": top}


class ResponsesReply:
    """A whole response is made by the code that streams one, so it is the one in the stream's last event."""

    def __init__(self, model: str, asked: ResponsesRequest, request: Request, logprobs: LogprobWriter | None) -> None:
        self._head = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= asked.settings() | {"temperature": request.temperature, "top_p": request.top_p}
        self._prompt = request.prompt if asked.return_token_ids else None
        self._logprobs = logprobs
        self._numbers = itertools.count()
        self._has_begun = False
        self._status = "in_progress"
        self._output: list[JsonBody] = []  # the items that are done
        self._open: _TextItem | None = None
        self._unplaced: list[PlacedLogprob] = []  # of tokens whose text has yet to come
        self._tokens: list[int] = []

    def collect(self, index: int, delta: Delta) -> None:
        for _ in self._take(delta):
            pass

    def whole(self, usage: Usage) -> JsonBody:
        body = self._body() | {"usage": _usage_body(usage)}
        if self._prompt is not None:
            body |= {"prompt_token_ids": self._prompt, "token_ids": self._tokens}
        return body

    def chunk(self, index: int, delta: Delta) -> str:
        return self._written(self._take(delta))

    def ending(self, usage: Usage) -> str:
        return self._written([(f"response.{self._status}", {"response": self.whole(usage)})])

    def failure(self, error: ApiError) -> str:
        self._status = "failed"
        if self._open is not None:
            self._output.append(self._open.body("incomplete"))
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        told = cause | {"code": error.code or cause["code"], "param": error.param}
        return self._written([("error", told), ("response.failed", {"response": self._body() | {"error": cause}})])

    def _written(self, events: Iterable[ResponseEvent]) -> str:
        bodies = ({"type": kind, "sequence_number": next(self._numbers), **fields} for kind, fields in events)
        return "".join(f"event: {body['type']}\n{event(body)}" for body in bodies)

    def _body(self) -> JsonBody:
        return self._head | {
            "status": self._status,
            "completed_at": int(time.time()) if self._status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "error": None,
            "output": list(self._output),
            "usage": None,
        }

    def _take(self, delta: Delta) -> Iterator[ResponseEvent]:
        if not self._has_begun:
            self._has_begun = True
            yield "response.created", {"response": self._body()}
            yield "response.in_progress", {"response": self._body()}
        self._tokens += delta.tokens
        self._unplaced += delta.logprobs
        if delta.reasoning:
            yield from self._write(delta.reasoning, is_reasoning=True)
        if delta.text:
            yield from self._write(delta.text, is_reasoning=False)
        for call in delta.tool_calls:
            yield from self._call(call)
        if delta.finish_reason:
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            if self._open is None and not self._output:
                yield from self._write("", is_reasoning=False)
            yield from self._close(self._status)

    def _write(self, text: str, is_reasoning: bool) -> Iterator[ResponseEvent]:
        if self._open is None or self._open.is_reasoning != is_reasoning:
            yield from self._close("completed")
            self._open = _TextItem(is_reasoning, _new_id("rs" if is_reasoning else "msg"), len(self._output))
            yield from self._open.opened()
        logprobs = self._logprobs.for_chat(self._unplaced)["content"] if self._logprobs and not is_reasoning else []
        self._unplaced = []
        if text:
            yield self._open.extended(text, logprobs)

    def _call(self, call: ToolCall) -> Iterator[ResponseEvent]:
        yield from self._close("completed")
        self._unplaced = []
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        index = {"output_index": len(self._output)}
        place = index | {"item_id": item["id"]}
        self._output.append(item | {"arguments": call.arguments, "status": "completed"})
        yield "response.output_item.added", index | {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "response.function_call_arguments.delta", place | {"delta": call.arguments}
        yield "response.function_call_arguments.done", place | {"arguments": call.arguments}
        yield "response.output_item.done", index | {"item": self._output[-1]}

    def _close(self, status: str) -> Iterator[ResponseEvent]:
        if self._open is not None:
            self._output.append(self._open.body(status))
            yield from self._open.closed(status)
            self._open = None


def _usage_body(usage: Usage) -> JsonBody:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }
