"""The models, the batch and the training step that every side of a comparison shares."""

import argparse
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import harness
import torch
import transformers

# The default for several ranks: every peer can shard it, since all its sizes are even and nothing is tied.
LLAMA = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
STEP_FORMATS = {"seconds": "{:.3f}", "speed": "{:.2f}x", "peak MB": "{:.0f}", "loss": "{:.3f}"}
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Clock(transformers.generation.BaseStreamer):
    """Notes when the prompt comes, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def parser(
    description: str | None,
    model: str | None,
    batch_size: int = 2,
    length: int = 512,
    random_model: str = "Llama of 125M",
) -> argparse.ArgumentParser:
    found = harness.parser(description)
    found.add_argument("--model", default=model, help=f"hub name or folder; None is a random {random_model} parameters")
    found.add_argument("--batch-size", type=int, default=batch_size, help="rows")
    found.add_argument("--length", type=int, default=length, help="tokens in a row")
    return found


@contextmanager
def source(options: argparse.Namespace, config: transformers.PreTrainedConfig | None = None) -> Iterator[str]:
    """The model that the options name, or else a random one of this config."""
    if options.model:
        yield options.model
        return
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        config = config or transformers.LlamaConfig(**LLAMA)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        yield folder


def load(library: Any, name: str, options: argparse.Namespace, device: torch.device) -> Any:
    model = library.AutoModelForCausalLM.from_pretrained(name, dtype=harness.DTYPES[options.dtype]).to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # or it may stay a mapping of the file, whose pages are counted late
    return model


def tokens(model: Any, options: argparse.Namespace, device: torch.device, seed: int = 0) -> torch.Tensor:
    shape = options.batch_size, options.length
    return torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def matrix_flops(model: transformers.PreTrainedModel, options: argparse.Namespace) -> float:
    """Of the linear layers and of causal attention, forward and backward."""
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear | transformers.Conv1D)]
    attention = model.config.num_hidden_layers * model.config.hidden_size * options.length
    return 6 * options.batch_size * options.length * (sum(layer.weight.numel() for layer in layers) + attention)


def adamw(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    groups: dict[type, list[torch.Tensor]] = {}  # the fused optimizer cannot mix plain and distributed tensors
    for parameter in parameters:
        groups.setdefault(type(parameter), []).append(parameter)
    return torch.optim.AdamW([{"params": group} for group in groups.values()], lr=1e-5, fused=True)


def training(model: Any, batch: torch.Tensor) -> harness.Run:
    optimizer = adamw(model.train().parameters())

    def step() -> dict[str, float]:
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.item()}

    return step


def deepspeed_config(options: argparse.Namespace, **settings: Any) -> dict[str, Any]:
    precision = {} if options.dtype == "fp32" else {options.dtype: {"enabled": True}}
    return {"train_batch_size": options.batch_size, "gradient_clipping": 0.0, **precision, **settings}
