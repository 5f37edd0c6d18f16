"""A page on which a person prompts the model while it trains."""

import secrets
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedTokenizerBase

from oslo import extras
from oslo.training.reporting.provider import WAITING, BaseProvider

_STARTED = "/gradio_api/startup-events"  # gradio asks itself for this as it launches, and is told true or false


class GradioProvider(BaseProvider):
    """A web page on which to prompt the model while it trains.

    Its address has a secret, without which no one gets an answer. The page is on this machine alone, has no public link
    and sends no analytics, unless you say otherwise.

    Args:
        port: by default the first free one from 7860. Once the training has begun, `url` has the address.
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
                [send.click, prompt.submit], self._reply, prompt, shown, api_name="ask", concurrency_limit=WAITING
            )
        self._page = page.queue(max_size=4 * WAITING)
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
