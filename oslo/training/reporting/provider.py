"""Lets someone prompt the model while it trains. A prompt waits on rank 0, and all ranks answer it between steps."""

import queue
import secrets
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from oslo import extras
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.random import derive_seed
from oslo.parallel.data.engine import mesh_of
from oslo.training.config import TrainConfig
from oslo.training.reporting.prompting import evaluating, generation_settings, prompt_room
from oslo.training.state import TrainedModel

_WAITING = 8  # prompts; more are turned away
_STARTED = "/gradio_api/startup-events"  # gradio asks itself for this as it launches, and is told true or false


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
        tokenizer: the model's.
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
        """Waits for the end of a step, and has the model answer.

        Args:
            prompt: the text to continue or, in a chat, to answer.

        Returns:
            Pairs of the answer so far and None. The last has the number of steps that the model had taken.
        """
        with self._lock:  # a tokenizer must not be used by two threads at once either
            if not self._is_open:
                raise ValueError("The model is not training now.")
            if len(self._waiting) >= _WAITING:
                raise ValueError(f"{_WAITING} prompts are waiting already. Try again after the next steps.")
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


class GradioProvider(BaseProvider):
    """A web page on which to prompt the model while it trains.

    Its address has a secret, without which no one gets an answer. The page is on this machine alone, has no public link
    and sends no analytics, unless you say otherwise.

    Args:
        tokenizer: the model's.
        port: by default the first free one from 7860. Once the training has begun, `url` has the address.
        host: the address to listen on.
        share: asks Gradio for a public link.
        auth: a name and a password that the page asks for.
        **options: `generation_config` and `chat`, as for `BaseProvider`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        port: int | None = None,
        host: str = "127.0.0.1",
        share: bool = False,
        auth: tuple[str, str] | None = None,
        **options: Any,
    ) -> None:
        extras.require("gradio", "GradioProvider")
        super().__init__(tokenizer, **options)
        self._launch = {"server_name": host, "server_port": port, "share": share, "auth": auth}
        self.url: str | None = None
        self._page: Any = None

    def _reply(self, prompt: str) -> Iterator[tuple[str, str]]:
        try:
            answers = self.ask(prompt)
            yield "", "Waiting for the end of this step..."
            for text, step in answers:
                yield text, "Answering..." if step is None else f"Answered after step {step}."
        except ValueError as error:
            yield "", str(error)

    def start(self) -> None:
        import gradio
        from starlette.middleware import Middleware

        from oslo.training.reporting.secret_path import SecretPath

        with gradio.Blocks(title="oslo", analytics_enabled=False) as page:
            gradio.Markdown("# Prompt the model while it trains\nIt answers between two steps, with its weights then.")
            prompt = gradio.Textbox(label="Prompt", lines=1, max_lines=12, autofocus=True)
            send = gradio.Button("Send", variant="primary")
            shown = [gradio.Textbox(label="Answer", lines=6), gradio.Textbox(label="Status")]  # text, never markup
            gradio.on(
                [send.click, prompt.submit], self._reply, prompt, shown, api_name="ask", concurrency_limit=_WAITING
            )
        self._page = page.queue(max_size=4 * _WAITING)
        theme = gradio.themes.Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
        quietly = {"prevent_thread_lock": True, "quiet": True, "inline": False, "ssr_mode": False, "footer_links": []}
        secret = secrets.token_hex(16)
        guard = Middleware(SecretPath, secret, [_STARTED])
        guarded = {"root_path": f"/{secret}", "app_kwargs": {"middleware": [guard]}}
        # A browser keeps the history by port, so whoever serves there next could read it.
        _, local, public = page.launch(**self._launch, **quietly, **guarded, theme=theme, run_history=False)
        self.url = f"{(public or local).rstrip('/')}/{secret}/"
        print(f"Prompt the model at {self.url}", flush=True)

    def stop(self) -> None:
        if self._page is not None:
            self._page.close(verbose=False)
        self._page = self.url = None
