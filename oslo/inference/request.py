"""What the scheduler and the engine tell each other at each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oslo.mixers.flat.storage import SPARE, Copy

PREFILL_TOKENS = 256


class Capacity(NamedTuple):
    """What an engine can hold."""

    places: Mapping[int, int]  # in each pool of the cache
    is_paged: bool = True  # otherwise each request has the model's own cache, of which the pages only keep count
    shares_prefixes: bool = True
    steps_in_flight: int = 1  # one for each stage, if they work at once
    prefill_tokens: int = PREFILL_TOKENS  # of a prompt in one step, so that it does not hold up the answers under way
    steps_differ: bool = False  # as in `Storage`


@dataclass(frozen=True)
class Request:
    """One answer to generate."""

    id: int  # these rise in the order of arrival
    prompt: list[int]
    max_tokens: int
    end_tokens: tuple[int, ...] = ()
    group: int = 0  # requests that were asked for together. The scheduler shares out places by group
    adapter: str | None = None
    cache_key: str | None = None  # only requests with the same one share anything
    grammar: str | None = None  # for llguidance
    top_logprobs: int | None = None  # alternatives to report with each token; None asks for no log-probabilities
    scores_prompt: bool = False  # report them for the prompt's tokens too
    ignores_end_tokens: bool = False
    reports_sampled_logprob: bool = False
    seed: int | None = None  # with one, the tokens are those of `generate`. Without, only their distribution is
    temperature: float = 0.0  # zero is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    rules: dict[str, Any] = field(default_factory=dict)  # the generation config's other settings of the logits


class Chunk(NamedTuple):
    """Consecutive tokens of one request for the model to read: part of a prompt, or an answer's latest token."""

    request_id: int
    tokens: list[int]
    start: int  # the position of the first; all before it are in the cache
    tables: Mapping[int, list[int]]  # the request's pages, by pool
    adapter: str | None = None
    samples: bool = True  # no token follows these yet, so the next is to be chosen
    scores_prompt: bool = False  # the logits of every position are needed
    prompt_length: int = 0
    state: int = SPARE  # the slot of the request's recurrent states
    snapshots: Mapping[int, int] = {}  # slots that get a copy of those, by the number of tokens that each follows
    copies: Sequence[Copy] = ()  # that come first

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def wanted_logits(self) -> int:
        """Of how many of its last positions."""
        return len(self.tokens) if self.scores_prompt else int(self.samples)


class Step(NamedTuple):
    chunks: list[Chunk]
    started: list[Request]  # those whose first chunk is in this step
    preempted: list[int]  # requests that have lost their cache, and will read their tokens again
    ended: list[int]


class Logprob(NamedTuple):
    """From the model's logits, before any sampling setting or grammar."""

    token: int
    value: float
    top: list[tuple[int, float]]  # the likeliest tokens at this position, in order


@dataclass
class Output:
    """A request's next token, or why it has failed."""

    request_id: int
    token: int = 0
    finish_reason: str | None = None  # "stop" or "length"
    logprob: Logprob | None = None
    sampled_logprob: float | None = None  # under the distribution from which it was drawn
    prompt_logprobs: list[Logprob] | None = None  # with the first token; for the prompt's second token onwards
    error: str | None = None
    is_fault_of_request: bool = False  # the error is, as against the model's
    has_text: bool = True  # an end token after a schema's value has none
