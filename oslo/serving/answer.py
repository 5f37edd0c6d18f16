"""Turns one request's outputs into what its client gets."""

from dataclasses import dataclass, field
from typing import NamedTuple

from oslo.inference.request import Logprob, Output
from oslo.serving.message_parser import MessageParser, MessagePart, ToolCall
from oslo.serving.text import EndStrings, StopStrings, TokenDecoder


class PlacedLogprob(NamedTuple):
    logprob: Logprob
    offset: int  # of its token in the answer's text, in characters


@dataclass
class Delta:
    """A piece of an answer. The sum of the pieces is the whole answer."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[PlacedLogprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None
    finish_reason: str | None = None
    tokens: list[int] = field(default_factory=list)  # only if the request asks for them

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tool_calls += later.tool_calls
        self.logprobs += later.logprobs
        self.tokens += later.tokens
        if later.prompt_logprobs is not None:
            self.prompt_logprobs = later.prompt_logprobs
        self.finish_reason = later.finish_reason


@dataclass
class AnswerWriter:
    """Turns the tokens of one answer into deltas, as they come.

    Attributes:
        decoder: None if only the prompt is wanted, and the one token that the workers choose is not.
        parser: for a chat whose answers may have reasoning or tool calls.
        stops_at_call: whether the first tool call ends the answer.
        ends: if the generation config has stop strings.
        stop_tokens: the request's own, which end the answer and add no text.
        gives_tokens: whether the deltas have the tokens themselves.
    """

    decoder: TokenDecoder | None
    stops: StopStrings
    parser: MessageParser | None = None
    stops_at_call: bool = False
    ends: EndStrings | None = None
    stop_tokens: frozenset[int] = frozenset()
    gives_tokens: bool = False
    tokens: int = 0
    reasoning_tokens: int = 0
    _tokens_shown: int = 0  # up to the last that has given text, reasoning or a call
    _characters: int = 0
    _has_called: bool = False

    def add(self, output: Output) -> Delta:
        if self.decoder is None:
            return Delta(prompt_logprobs=output.prompt_logprobs, finish_reason="length")
        self.tokens += 1
        reason = output.finish_reason
        is_stop_token = output.token in self.stop_tokens
        if is_stop_token or (self.ends and self.ends.ends_with(output.token)):
            reason = "stop"
        logprobs = [PlacedLogprob(output.logprob, self._characters)] if output.logprob else []
        text = self.decoder.add(output.token) if output.has_text and not is_stop_token else ""
        if reason:
            text += self.decoder.flush()
        self._characters += len(text)
        text = self.stops.add(text + self.stops.stand_in(output.token), is_last=bool(reason))
        is_cut = reason == "length" or self.stops.has_stopped
        if self.stops.has_stopped:
            reason = "stop"

        part = self.parser.add(text, bool(reason), is_cut) if self.parser else MessagePart(text)
        if part.tool_calls and self.stops_at_call:
            del part.tool_calls[1:]
            reason = "stop"
        self._has_called |= bool(part.tool_calls)
        if reason == "stop" and self._has_called:
            reason = "tool_calls"
        if part.reasoning:
            self.reasoning_tokens += self.tokens - self._tokens_shown
        if part.reasoning or part.content or part.tool_calls:
            self._tokens_shown = self.tokens
        tokens = [output.token] if self.gives_tokens else []
        return Delta(part.content, part.reasoning, part.tool_calls, logprobs, output.prompt_logprobs, reason, tokens)
