"""Lets someone prompt the model while it trains. A prompt waits on rank 0, and all ranks answer it between steps."""

import queue
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.random import derive_seed
from oslo.parallel.data.engine import mesh_of
from oslo.training.config import TrainConfig
from oslo.training.reporting.prompting import evaluating, generation_settings, prompt_room
from oslo.training.state import TrainedModel

WAITING = 8  # prompts; more are turned away


@dataclass
class _Request(BaseStreamer):
    ids: list[int]
    # Tokens, and then a step.
    events: queue.SimpleQueue[list[int] | int | Exception] = field(default_factory=queue.SimpleQueue)
    has_begun: bool = False

    def put(self, value: torch.Tensor) -> None:
        if self.has_begun:  # the first is the prompt
            self.events.put(value.flatten().tolist())
        self.has_begun = True

    def end(self) -> None: ...


class BaseProvider:
    """Lets someone prompt the model between two steps of a run.

    Call `ask` from any thread of rank 0. A subclass offers it to people, between `start` and `stop`.

    Args:
        generation_config: arguments of `generate`; by default, 32 greedy tokens.
        chat: whether a prompt is a user's turn in the chat template; by default, if the tokenizer has one.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        generation_config: GenerationConfig | Mapping[str, Any] | None = None,
        chat: bool | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.generation_config = generation_config
        self.chat = bool(tokenizer.chat_template) if chat is None else chat
        self._waiting: list[_Request] = []
        self._lock = threading.Lock()
        self._is_open = False

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def ask(self, prompt: str) -> Iterator[tuple[str, int | None]]:
        """Yields the answer as it grows. With the last, it gives the number of steps that the model had taken."""
        with self._lock:  # a tokenizer must not be used by two threads at once either
            if not self._is_open:
                raise ValueError("The model is not training now.")
            if len(self._waiting) >= WAITING:
                raise ValueError(f"{WAITING} prompts are waiting already. Try again after the next steps.")
            request = _Request(self._encode(prompt))
            self._waiting.append(request)
        return self._answers(request)

    def _encode(self, prompt: str) -> list[int]:
        if not prompt or not prompt.strip():
            raise ValueError("The prompt is empty.")
        if self.chat:
            turn = [{"role": "user", "content": prompt}]
            prompt = str(self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True))
        ids = self.tokenizer(prompt[: 100 * self._room], add_special_tokens=not self.chat, verbose=False)["input_ids"]
        if len(ids) > self._room or len(prompt) > 100 * self._room:
            raise ValueError(f"The prompt is too long: this model has room for {self._room} tokens.")
        return ids

    def _answers(self, request: _Request) -> Iterator[tuple[str, int | None]]:
        tokens: list[int] = []
        while isinstance(event := request.events.get(), list):
            tokens += event
            yield str(self.tokenizer.decode(tokens, skip_special_tokens=True)), None
        if isinstance(event, Exception):
            raise event
        yield str(self.tokenizer.decode(tokens, skip_special_tokens=True)), event

    def open(self, model: TrainedModel) -> None:
        """The trainer calls this and the methods below, on every rank."""
        self._settings = generation_settings(model, self.tokenizer, self.generation_config)
        self._room = prompt_room(model, self._settings["max_new_tokens"])
        if mesh_of(model).world.rank == 0:
            self._is_open = True
            self.start()

    @property
    def has_prompt(self) -> bool:
        return bool(self._waiting)

    def answer(self, model: TrainedModel, config: TrainConfig, step: int) -> None:
        """One prompt, so that the training goes on however many there are."""
        request = self._waiting[0] if self._waiting else _Request([])
        ids = torch.tensor([all_gather_objects(request.ids, mesh_of(model).world)[0]])
        streamer = request if self._settings.get("num_beams", 1) == 1 else None
        with evaluating(model, config, derive_seed(config.seed, "prompt", step)):
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "streamer": streamer}
            tokens = model.generate(**inputs, **self._settings)  # type: ignore[operator]  # only some have it
        request.events.put([] if streamer else tokens[0, ids.shape[1] :].tolist())
        request.events.put(step)
        with self._lock:
            del self._waiting[:1]

    def close(self) -> None:
        with self._lock:
            was_open = self._is_open
            self._is_open = False
            waiting = self._waiting
            self._waiting = []
        for request in waiting:
            request.events.put(ValueError("The training ended before this prompt's turn."))
        if was_open:
            self.stop()
