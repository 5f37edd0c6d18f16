"""Everything that a server can be told."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, field_validator

from oslo.settings import PathText, QuantizationName, Settings, setting


def _listed(value: Any) -> Any:
    """From "0,1", 0 or ["cuda:0", "cuda:1"]."""
    parts = [
        part.strip() for one in (value if isinstance(value, list | tuple) else [value]) for part in str(one).split(",")
    ]
    return [part.removeprefix("cuda:") for part in parts]


class DeployConfig(Settings):
    """Everything that a server can be told. docs/config.md lists the fields."""

    aliases: ClassVar = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size"}

    model: PathText = setting("", "hub name, or a folder: a Hugging Face one, a split checkpoint or a LoRA adapter")
    model_args: dict[str, Any] = setting({}, "for from_pretrained: revision, config overrides")
    adapters: dict[str, PathText] = setting(
        {}, "LoRA adapters beside the model, as name: folder; requests pick by name"
    )
    tokenizer: PathText | None = setting(None, "by default the model's")
    chat_template: PathText | None = setting(
        None, "a file, or a model whose template to take; by default the tokenizer's"
    )
    generation_config: dict[str, Any] = setting({}, "fields that replace those of the model's own; null unsets one")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting("auto", "auto is the checkpoint's")
    quantization: QuantizationName | None = setting(
        None, "of the weights; by default as they are stored or were trained"
    )
    fuse: bool = setting(True, "use the fused kernels")
    weights: Literal["int8"] | None = setting(None, "on a CPU, hold the weights in 8 bits, in half the memory")
    name: str | None = setting(None, "by which requests name the model; by default as it was given")
    description: str = setting("", "shown by /v1/models")
    service_type: Literal["chat", "completions", "embedding"] | None = setting(None, "by default all that it can")
    pooling: Literal["mean", "cls", "last"] | None = setting(None, "of embeddings; by default the model's, or mean")

    tensor_parallel_size: PositiveInt = setting(1, "tensor ranks")
    pipeline_parallel_size: PositiveInt = setting(1, "pipeline stages")
    replicas: PositiveInt = setting(1, "groups of workers behind one queue")
    devices: Annotated[list[str], BeforeValidator(_listed)] | None = setting(
        None, "a GPU's number for each worker, or cpu"
    )

    host: str = setting("127.0.0.1", "the address to listen on", min_length=1)
    port: NonNegativeInt = setting(8000, "0 takes a free one", lt=65536)
    endpoint_prefix: str = setting("", "goes before /v1")
    api_key: str | None = setting(None, "for /v1 and /metrics; by default $OSLO_API_KEY", min_length=1, repr=False)

    max_body_bytes: PositiveInt = setting(2**21, "of a request")
    max_context: int | None = setting(None, "tokens of a prompt and its answer; by default the model's limit", ge=2)
    max_cache_tokens: int | None = setting(None, "that a replica's cache holds; by default from free memory", ge=16)
    max_batch_size: PositiveInt = setting(32, "answers that a replica works on at once")
    max_queue: PositiveInt = setting(256, "answers that may wait for a place")
    drain_seconds: NonNegativeInt = setting(60, "that requests have to finish after SIGTERM")
    extras: dict[str, Any] = setting({}, "for your own code; oslo does not read it")

    @field_validator("endpoint_prefix")
    @classmethod
    def _as_path(cls, prefix: str) -> str:
        parts = [part for part in prefix.split("/") if part]
        if not all(re.fullmatch(r"[A-Za-z0-9_~-][A-Za-z0-9._~-]*", part) for part in parts):
            raise ValueError("must be a path of letters, digits and . _ ~ -")
        return "".join(f"/{part}" for part in parts)

    @field_validator("devices")
    @classmethod
    def _as_devices(cls, devices: list[str] | None) -> list[str] | None:
        if devices is not None and {*devices} != {"cpu"} and not (devices and all(map(str.isdecimal, devices))):
            raise ValueError("must be cpu, or the numbers of GPUs")
        return devices
