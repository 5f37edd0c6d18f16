"""The page, through its own HTTP interface on loopback."""

import threading
import time
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
import transformers

import oslo
from oslo.training import BaseProvider, Callback, GradioProvider, TrainConfig, Trainer
from tests.support import models
from tests.support.compare import assert_same, weights
from tests.support.training import records

PROMPT = "<b>Oslo</b> is"


def statuses(url):
    """Of the printed address, and of requests by someone who knows only its port."""
    with httpx.Client(base_url=f"http://{urlsplit(url).netloc}", trust_env=False) as client:
        own = client.get(url).status_code
        paths = ["/", "/config", "/gradio_api/info", f"/{'0' * 32}/", "/å/", urlsplit(url).path[:-2] + "/"]
        replies = [client.get(path) for path in paths]
        replies += [client.post(f"/gradio_api/{path}", json={"data": ["a"]}) for path in ("call/ask", "upload")]
        return own, {reply.status_code for reply in replies}


class Visitor(Callback):
    """Sends prompts after step 2, and holds that step until the last is waiting."""

    def on_step_end(self, trainer, report):
        if report.step == 2 and trainer.model.mpu.world.rank == 0:
            self.thread = threading.Thread(target=self.visit, args=[trainer.data_provider.url])
            self.thread.start()
            while self.thread.is_alive() and not trainer.data_provider.has_prompt:
                time.sleep(0.01)

    def visit(self, url):
        from gradio_client import Client

        port = urlsplit(url).port
        self.addresses = {c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == port}
        self.statuses = statuses(url)
        client = Client(url, verbose=False, analytics_enabled=False)
        self.replies = [client.predict(prompt, api_name="/ask") for prompt in (" ", "word " * 100, PROMPT)]
        client.close()

    def on_train_end(self, trainer):
        if hasattr(self, "thread"):
            self.thread.join()


def train(source, folder, steps, has_page):
    tokenizer, visitor = transformers.AutoTokenizer.from_pretrained(source), Visitor()
    model = models.randomized(transformers.AutoModelForCausalLM.from_pretrained(source))  # which has dropout
    oslo.parallelize(model, tensor_parallel_size=2)
    page = GradioProvider(tokenizer, generation_config={"max_new_tokens": 5}) if has_page else None
    config = TrainConfig(output_dir=folder, max_steps=steps, optimizer="sgd", learning_rate=0.5, report_to=[])
    config.lr_scheduler_type, config.trainset_rate = "constant", 0
    Trainer(model, config, records(), data_provider=page, callbacks=[visitor] * has_page).train()
    tokens = model.eval().generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=5)[0, -5:]
    values = {name: value for name, (_, value) in weights(model).values.items()}
    return values, tokenizer.decode(tokens), *map(vars(visitor).get, ("replies", "addresses", "statuses"))


def test_a_prompt_is_answered_between_steps_and_changes_nothing(ranks, small_gpt2, tmp_path):
    with_page, without = (ranks.run(2, train, small_gpt2, tmp_path, 4, has_page) for has_page in (True, False))
    for visited, alone in zip(with_page, without, strict=True):
        assert_same([visited[0]], alone[0], 0)
    (empty, long, answered), addresses, (own, strangers) = with_page[0][2:]
    assert addresses == {"127.0.0.1"} and own == 200 and strangers == {401}
    assert empty == ("", "The prompt is empty.") and "too long" in long[1]
    assert answered == (ranks.run(2, train, small_gpt2, tmp_path, 2, False)[0][1], "Answered after step 2.")


def waiting_prompts(source):
    provider = BaseProvider(transformers.AutoTokenizer.from_pretrained(source))
    provider.open(oslo.AutoModelForCausalLM.from_pretrained_with_parallel(source))
    answers = [provider.ask("a") for _ in range(8)]
    with pytest.raises(ValueError, match="8 prompts are waiting"):
        provider.ask("a")
    provider.close()
    with pytest.raises(ValueError, match="ended before this prompt's turn"):
        next(answers[0])
    with pytest.raises(ValueError, match="not training now"):
        provider.ask("a")


def test_the_queue_is_bounded_and_nobody_waits_past_the_end(ranks, small_gpt2):
    ranks.run(1, waiting_prompts, small_gpt2)
