"""Everything that a run can be told. It is checked as it is written, before torch or any model has loaded."""

import datetime
import json
import os
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, field_validator, model_validator

from oslo.distributed import ds_config as deepspeed
from oslo.distributed.layout import SHORT_NAMES, Layout, PipelineSchedule, reworded
from oslo.imports import importing_libraries
from oslo.settings import PathText, QuantizationName, Settings, read_mapping, setting
from oslo.training.presets import PeftType, preset_for
from oslo.training.state import TrainedModel

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FileList = Annotated[
    list[PathText], BeforeValidator(lambda value: [value] if isinstance(value, str | os.PathLike) else value)
]
NameList = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Schedule = Literal["linear", "cosine", "constant"]

# The config's field for each of the layout's that it sets.
LAYOUT_FIELDS = {
    **{name: f"{short}_size" for name, short in SHORT_NAMES.items()},
    "micro_batch_size": "pipeline_micro_batch_size",
    **{name: name for name in ("pipeline_schedule", "sequence_parallel", "offload_activations", "mlp_tile_size")},
    **{name: name for name in ("fsdp", "fsdp_shard_size", "fsdp_cpu_offload", "router_bias_rate")},
}
_WORDS = LAYOUT_FIELDS | {"fsdp=True": "fsdp", "DeepSpeed": "ds_config", "the number of replicas": "dp_size"}


class TrainConfig(Settings):
    """Everything that a run can be told. docs/config.md lists the fields.

    A step takes `train_micro_batch_size x gradient_accumulation_steps x dp_size` records: the global batch.
    """

    aliases: ClassVar = {
        **{alias: LAYOUT_FIELDS[name] for name, short in SHORT_NAMES.items() for alias in (name, short)},
        "dp": "dp_size",
        "epoch": "train_epochs",
        "batch_size": "train_micro_batch_size",
    }

    model: PathText = setting("", "hub name or folder")
    model_args: dict[str, Any] = setting({}, "for from_pretrained: dtype, revision, config overrides")
    tokenizer: PathText | None = setting(None, "hub name or folder; by default the model's")
    output_dir: PathText = setting("outputs", "for the model, checkpoints and logs")

    data: FileList = setting([], "text, JSON, CSV or Parquet files, a hub dataset, or token files")
    eval_data: FileList = setting([], "to evaluate on; by default, trainset_rate percent of the data")
    data_format: str | None = setting(None, "txt, json, jsonl, csv, tsv or parquet; by default each file's suffix")
    data_encoding: str | None = setting(None, "of files without a byte order mark; by default utf-8")
    trainset_rate: float = setting(20, "percent held out when no evaluation set is given", ge=0, lt=100)
    max_seq_len: int | None = setting(None, "tokens in a record; by default the model's limit, at most 4096", ge=2)
    shuffle: bool = setting(True, "the records, in each epoch")
    packing: bool = setting(False, "join whole records into rows of max_seq_len; batch sizes then count rows")
    ignore_fields: NameList = setting([], "of the records, to train without though they have a meaning")
    chat_template: PathText | None = setting(
        None, "a file, or a model whose template to take; by default the tokenizer's"
    )
    template_date: datetime.date | None = setting(
        None, "for a template that writes one; by default the run's first day"
    )
    add_tokens: NameList = setting([], "to add to the tokenizer and the embedding, and to train")
    images: bool | None = setting(None, "load the model with its image tower; by default if the data has images")
    freeze_tower: bool = setting(False, "train the projector and the language model, but not the image tower")
    processor_args: dict[str, Any] = setting({}, "for the images' processor, such as size or do_image_splitting")

    tp_size: PositiveInt = setting(1, "tensor ranks")
    pp_size: PositiveInt = setting(1, "pipeline stages")
    cp_size: PositiveInt = setting(1, "context ranks, which divide each row's tokens")
    ep_size: PositiveInt = setting(1, "replicas that divide the experts; a factor of dp_size")
    dp_size: PositiveInt | None = setting(None, "replicas; by default as many as there are processes or GPUs for")
    pipeline_micro_batch_size: PositiveInt = setting(1, "rows that go through a stage at once")
    pipeline_schedule: PipelineSchedule = setting("1f1b", "of the stages")
    sequence_parallel: bool = setting(False, "tensor ranks divide the tokens too")
    fsdp: bool = setting(False, "FSDP2 spreads weights, gradients and optimizer state over the replicas")
    fsdp_shard_size: PositiveInt | None = setting(None, "replicas that share one copy of them; by default all")
    fsdp_cpu_offload: bool = setting(False, "FSDP2 keeps them on the CPU")
    ds_config: dict[str, Any] | None = setting(None, "DeepSpeed's config, or its file; may hold monitor_config")
    fuse: bool = setting(True, "use the fused kernels")
    gradient_checkpointing: bool = setting(False, "recompute activations in the backward pass")
    offload_activations: bool = setting(False, "gradient checkpointing, with each block's input kept on the host")
    mlp_tile_size: PositiveInt | None = setting(None, "tokens that an MLP runs on at a time; by default all")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", "auto is bf16 on GPUs that have it, else fp32")

    train_epochs: PositiveInt = setting(1, "passes over the data")
    max_steps: PositiveInt | None = setting(None, "overrides train_epochs")
    train_micro_batch_size: PositiveInt = setting(4, "records in one call of a replica")
    gradient_accumulation_steps: PositiveInt = setting(1, "such calls in a step")
    optimizer: Literal["adamw", "sgd", "lomo", "adalomo", "muon"] = setting("adamw", "unless the Trainer is given one")
    learning_rate: float = setting(2e-5, "with an adapter the default is 2e-4", gt=0)
    lr_scheduler_type: Schedule | None = setting(
        None, "by default linear, or constant if the Trainer gets an optimizer"
    )
    warmup_steps: NonNegativeInt = setting(0, "over which the rate rises from zero")
    weight_decay: float = setting(0.0, "of matrices, and not of biases or norms", ge=0)
    max_grad_norm: float = setting(1.0, "0 does not clip, and is the default with adalomo", ge=0)
    router_bias_rate: float = setting(
        0.0, "moves each expert's routing bias toward an even load after each step; 0.001 is usual", ge=0
    )
    seed: int = setting(42, "for new weights, the order of the data and dropout", ge=0, lt=2**63)

    peft_type: PeftType = setting(PeftType.ALL, "what is trained")
    peft_config: dict[str, Any] | None = setting(None, "arguments of peft's config for that type")
    quantization: QuantizationName | None = setting(None, "of the frozen weights under an adapter; nf4 is QLoRA")
    adapter: PathText | None = setting(None, "a saved adapter to train further")

    eval_batch_size: PositiveInt | None = setting(None, "by default train_micro_batch_size")
    eval_on_start: bool = setting(True, "evaluate before the first step, as after the last")
    eval_per_n_steps: NonNegativeInt | None = setting(None, "steps between evaluations")
    eval_per_n_epochs: NonNegativeInt | None = setting(1, "epochs between evaluations; 0 is never")
    log_per_n_steps: PositiveInt | None = setting(None, "steps between readings of the losses; 1, or 10 on a GPU")
    save_per_n_steps: NonNegativeInt | None = setting(None, "steps between checkpoints")
    async_save: bool = setting(False, "go on training while a checkpoint is written, from a copy in host memory")
    keep_checkpoints: PositiveInt = setting(2, "the latest ones, besides the best")
    best_metric: str | None = setting(None, "decides which is best; by default the first that is a number")
    save_dtype: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "of the final model; auto keeps each tensor's trained precision, and bf16 rounds"
    )
    load_best_at_end: bool = setting(False, "end with the best checkpoint's weights")
    report_to: list[Literal["csv", "tensorboard", "wandb"]] | None = setting(None, "by default csv and tensorboard")
    device_tflops: float | None = setting(None, "a device's peak, for MFU; by default that of a known GPU", gt=0)
    profile_steps: NonNegativeInt = setting(0, "steps to record with torch's profiler, into output_dir/profile")

    strict_limits: bool = setting(False, "a value outside its advised range is an error, not a warning")
    extras: dict[str, Any] = setting({}, "for your own code; oslo does not read it")

    _advice_given: frozenset[str] = frozenset()

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **values: Any) -> Self:
        """Makes a config for a model, with that model's preset if it has one.

        Args:
            model: a hub name or a folder.
            **values: other fields, which replace the preset's.

        Returns:
            The config.
        """
        return cls.from_values({"model": model, **values})

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        values = cls.renamed(values)
        return super().from_values(cls.renamed(preset_for(str(values.get("model", ""))).defaults) | values)

    def build_model(self) -> TrainedModel:
        """Loads the causal language model. Call it on every rank.

        Returns:
            This rank's part of it: sharded, fused and adapted as configured.
        """
        from oslo.training.building import build_model  # and with it, torch

        return build_model(self)

    def build_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Loads the model's tokenizer, or the one that `tokenizer` names.

        Returns:
            The tokenizer, with `chat_template` and `add_tokens` applied.
        """
        from oslo.training.data.tokenizer_setup import build_tokenizer

        tokenizer = build_tokenizer(self)
        if tokenizer is None:
            raise ValueError(f"{self.model or 'The config'} has no tokenizer. Name one in the config's tokenizer.")
        return tokenizer

    @field_validator("peft_type", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return PeftType._missing_(value) or value

    @field_validator("add_tokens")
    @classmethod
    def _distinct_tokens(cls, tokens: list[str]) -> list[str]:
        if "" in tokens:
            raise ValueError("a token cannot be empty")
        return list(dict.fromkeys(tokens))

    @field_validator("ds_config", "peft_config", mode="before")
    @classmethod
    def _as_mapping(cls, value: Any) -> Any:
        if hasattr(value, "peft_type") and hasattr(value, "to_dict"):
            return json.loads(json.dumps(value.to_dict(), default=sorted))  # which has sets
        return read_mapping(value) if isinstance(value, str | os.PathLike) else value

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self._fill_defaults()
        self._settle_engine()
        self._check_layout()
        self._check_virtual_tokens()
        self._advise()
        return self

    def _check_virtual_tokens(self) -> None:
        if self.peft_type in (PeftType.ALL, PeftType.LoRA):
            return
        if self.add_tokens:
            raise ValueError(f"{self.peft_type} leaves the embedding as it is, so it cannot train add_tokens.")
        if self.packing:
            raise ValueError(f"packing does not work with {self.peft_type}: only a row's first record would get it.")

    def _fill_defaults(self) -> None:
        """Those that follow other fields, for as long as they are not given themselves."""
        named = (self.peft_config or {}).get("peft_type")
        if named and PeftType._missing_(named) is None:
            raise ValueError(f"peft_config is for {named}. Build that model yourself, with oslo.get_peft_model.")
        default = PeftType.LoRA if self.peft_config or self.adapter or self.quantization else PeftType.ALL
        implied = PeftType(named) if named else default
        if "peft_type" not in self.model_fields_set:
            vars(self)["peft_type"] = implied
        elif implied != self.peft_type and (named or self.peft_type == PeftType.ALL):
            raise ValueError(
                f"peft_type is {self.peft_type}, but peft_config, adapter or quantization is for {implied}."
            )
        if "learning_rate" not in self.model_fields_set:
            vars(self)["learning_rate"] = 2e-5 if self.peft_type == PeftType.ALL else 2e-4

    def _settle_engine(self) -> None:
        settings = deepspeed.engine_settings(self.ds_config)
        deepspeed.section(self.ds_config, "monitor_config")
        if self.precision != "auto" and deepspeed.precision(settings) not in (None, self.precision):
            raise ValueError(f"precision is {self.precision}, but ds_config says {deepspeed.precision(settings)}.")
        for key, name in (
            ("train_micro_batch_size_per_gpu", "train_micro_batch_size"),
            ("gradient_accumulation_steps", "gradient_accumulation_steps"),
            ("gradient_clipping", "max_grad_norm"),
        ):
            if name not in self.model_fields_set:
                vars(self)[name] = settings.get(key, type(self).model_fields[name].default)
            elif settings.get(key, getattr(self, name)) != getattr(self, name):
                raise ValueError(f"{name} is {getattr(self, name)}, but ds_config has {key}={settings[key]}.")
        # AdaLomo bounds each update by itself, without the second pass that a norm takes.
        is_clipping_given = "max_grad_norm" in self.model_fields_set or "gradient_clipping" in settings
        if self.optimizer == "adalomo" and not is_clipping_given:
            vars(self)["max_grad_norm"] = 0.0
        if self.optimizer != "adamw" and "optimizer" in settings:
            raise ValueError(f"optimizer is {self.optimizer}, and ds_config has one too. Leave one of them out.")
        if self.optimizer == "muon" and settings:
            raise ValueError("Muon needs whole matrices, and DeepSpeed flattens them. Use fsdp in place of ds_config.")
        if self.async_save and settings:
            raise ValueError("async_save does not work with ds_config, since DeepSpeed writes its own state. Use fsdp.")

    @property
    def layout(self) -> Layout:
        return Layout(**{name: getattr(self, field) for name, field in LAYOUT_FIELDS.items()})

    def ranks_to_start(self) -> int:
        """Without a launcher: those of `dp_size` replicas, or else of as many as the GPUs hold."""
        layout = self.layout
        if self.dp_size:
            return layout.replica_size * self.dp_size
        with importing_libraries():
            import torch

        return layout.fewest_ranks * max(1, torch.cuda.device_count() // layout.fewest_ranks)

    def _check_layout(self) -> None:
        settings = deepspeed.engine_settings(self.ds_config)
        with reworded(_WORDS):
            self.layout.check(self.dp_size, deepspeed.zero_stage(settings) if settings else None)
        if self.optimizer.endswith("lomo"):
            self.check_for_lomo(self.pp_size)

    def check_for_lomo(self, stages: int) -> None:
        """`stages` are the model's, which may have been built without the config."""
        with reworded(_WORDS):
            replace(self.layout, pipeline_parallel_size=stages).check(has_lomo=True)
        offloading = deepspeed.section(self.ds_config, "zero_optimization", "offload_param")
        has_fp16 = "fp16" in (self.precision, deepspeed.precision(self.ds_config))
        obstacles = {
            "gradient accumulation. Raise the batch size instead": self.gradient_accumulation_steps > 1,
            "fp16, whose overflow would show too late. Use bf16": has_fp16,
            "offload to NVMe": offloading.get("device") == "nvme",
        }
        if obstacle := next((text for text, is_there in obstacles.items() if is_there), None):
            raise ValueError(f"LOMO stores no gradient, so it does not work with {obstacle}.")

    def _advise(self) -> None:
        preset = preset_for(self.model)
        # The advised rates are AdamW's.
        values = vars(self) if self.optimizer == "adamw" else vars(self) | {"learning_rate": None}
        faults = list(preset.limit_for(self.peft_type).faults(values))
        if self.peft_type not in preset.support_peft_types:
            faults.append(f"peft_type is not one of the advised {', '.join(preset.support_peft_types)}")
        for fault in faults:
            message = f"For {self.peft_type} on {preset.base_model_type}, {fault}."
            if self.strict_limits:
                raise ValueError(message)
            if message not in self._advice_given and os.environ.get("RANK", "0") == "0":
                self._advice_given |= {message}
                warnings.warn(message, stacklevel=2)
