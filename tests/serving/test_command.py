import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import peft
import psutil
import pytest
import torch
import transformers

from oslo.cli import main
from oslo.serving import DeployConfig
from oslo.serving.served import Served
from oslo.serving.server import _environments
from tests.serving.test_server import Plain
from tests.support.serving import call, have_ended, send


@pytest.mark.slow
def test_an_adapter_is_served_over_stages_and_sigterm_drains(chatty, tmp_path):
    plain = Plain(chatty)
    plain.model = peft.get_peft_model(plain.model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    plain.model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "serve.yaml").write_text("pipeline_parallel_size: 2\nport: 1\n")
    command = [sys.executable, "-m", "oslo", "serve", "adapter", "--config", "serve.yaml", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            printed = ""
            while not (found := re.search(r"^Serving .* at (\S+)", printed, re.MULTILINE)):
                printed += next(process.stdout)
            url = found[1]
            assert printed.count("LlamaForCausalLM") == 1  # in the model's summary
            workers = psutil.Process(process.pid).children()
            sockets = [c for one in (psutil.Process(process.pid), *workers) for c in one.net_connections()]
            listening = [c for c in sockets if not c.raddr]  # importing bitsandbytes may connect to the Hub
            assert len(workers) == 2 and {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
            assert call(url, "models", headers={"Origin": "https://example.com"})[0] == 403
            assert (
                call(url, "completions", {"prompt": "Oslo"})[1]["choices"][0]["text"]
                == plain("Oslo", 16)
                != Plain(chatty)("Oslo", 16)
            )
            vector = torch.tensor(call(url, "embeddings", {"input": "Oslo"})[1]["data"][0]["embedding"])
            mean = plain.model.get_base_model().model(plain.tokens("Oslo")).last_hidden_state[0].mean(0)
            torch.testing.assert_close(vector, mean / mean.norm())

            asked = {"prompt": "a", "max_tokens": 300, "logit_bias": {"2": -100}, "stream": True}
            response = send(url, "completions", asked).getresponse()
            process.send_signal(signal.SIGTERM)
            assert response.read().decode().endswith('"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
            assert process.wait(60) == 0 and have_ended(worker.pid for worker in workers)
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tp", "3"], "more than the model's 2 attention heads"),
        (["--service-type", "chat"], "its tokenizer has no chat template"),
        (["--max-context", "100"], "the model has 64 positions"),
        (["--devices", "0"], "need a GPU each"),
        (["--endpoint-prefix", "a/{b}"], "endpoint_prefix: must be a path"),
        (["--replicas", "0"], "replicas: Input should be greater than 0"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_gets_a_message_before_a_worker_starts(small_gpt2, flags, words):
    with pytest.raises(SystemExit, match=f"^oslo: .*{words}"):
        main(["serve", str(small_gpt2), "--port", "0", *flags])


def test_a_port_in_use_is_named(small_gpt2):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="Cannot listen on 127"):
        main(["serve", str(small_gpt2), "--port", str(taken.getsockname()[1])])


def test_routes_and_pooling_follow_the_model(small_gpt2, chatty, tmp_path):
    assert Served(DeployConfig(model=small_gpt2)).routes == {"completions", "embedding"}
    assert Served(DeployConfig(model=chatty, service_type="chat")).routes == {"chat"}
    assert Served(DeployConfig(model="google-t5/t5-small")).routes == {"completions"}
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no tokenizer"):
        Served(DeployConfig(model=tmp_path))
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling", "path": "1"}]')
    (tmp_path / "1").mkdir()
    (tmp_path / "1/config.json").write_text('{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}')
    served = Served(DeployConfig(model=tmp_path, tokenizer=small_gpt2))
    assert (served.routes, served.recipe.pooling, served.context) == ({"embedding"}, "cls", 512)


def test_each_replica_gets_its_own_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")

    def shares(**values):
        return [one["CUDA_VISIBLE_DEVICES"] for one in _environments(DeployConfig(replicas=2, **values), 2)]

    assert (
        shares() == ["4,5", "6,7"]
        and shares(devices="cuda:3,2,3,2") == ["7,6"] * 2
        and shares(devices="cpu") == [""] * 2
    )


def test_version_1_opens():
    config = DeployConfig.from_file(Path(__file__).parent / "samples/deploy-v1.yaml")
    assert (config.replicas, config.devices, config.endpoint_prefix) == (2, ["0", "1", "2", "3"], "/support")


def test_version_1_with_adapters_opens():
    config = DeployConfig.from_file(Path(__file__).parent / "samples/deploy-v1-adapters.yaml")
    assert (config.adapters, config.max_cache_tokens) == ({"sql": "runs/sql", "support": "runs/support"}, 65536)
