"""What is to be planned, and one way to run it. It imports no torch."""

import json
import math
import shlex
from dataclasses import dataclass, replace
from typing import Any

from oslo.distributed.layout import SHORT_NAMES, Layout
from oslo.planning.trl_scripts import SCRIPTS, script_settings, script_words

MODES = ("full", "lora", "lomo", "inference", *SCRIPTS)
USABLE = 0.9  # of a GPU's memory; the rest is for its driver, NCCL and fragmentation
BUCKET = 50_000_000  # elements that ZeRO moves at once, at most
TILE_SIZE = 8192  # tokens. A GPU's products are no faster on more


@dataclass(frozen=True)
class Workload:
    model: str
    gpus: int
    gpu_memory: int  # bytes
    seq_len: int
    mode: str = "full"
    batch_size: int | None = None
    precision: str = "bf16"
    gpus_per_node: int = 8
    quantization: str | None = None  # as in `TrainConfig`
    revision: str | None = None  # of the model's hub name
    packing: bool = False
    image_tokens: int = 0  # of a row's `seq_len`, those that its images become
    host_memory: int | None = None  # bytes of a machine. None sets no limit
    # For the modes that run TRL's trainers:
    lora_targets: tuple[str, ...] = ()  # of the adapter that is trained. Without any, all the weights are
    completion_len: int = 0  # of a row's `seq_len`, the tokens that are sampled
    num_generations: int = 1  # rows for each prompt
    beta: float = 0.0  # of GRPO's KL term
    teacher: str | None = None
    teacher_quantization: str | None = None

    @property
    def runs_trl(self) -> bool:
        return self.mode in SCRIPTS

    @property
    def tuning(self) -> str:
        """What becomes of the weights: "full", "lora", "lomo" or "inference"."""
        if self.runs_trl:
            return "lora" if self.lora_targets else "full"
        return self.mode

    @property
    def has_reference(self) -> bool:
        return self.mode == "dpo" or self.beta > 0

    @property
    def rows_per_record(self) -> int:
        return 2 if self.mode == "dpo" else 1

    @property
    def records(self) -> int:
        """In a step, over all replicas. For inference, on each replica."""
        for_each_gpu = {"lomo": 1, "grpo": self.num_generations}.get(self.mode, 4)
        return self.batch_size or (8 if self.mode == "inference" else for_each_gpu * self.gpus)

    @property
    def rows(self) -> int:
        return self.rows_per_record * self.records

    @property
    def room(self) -> int:
        return int(USABLE * self.gpu_memory)

    @property
    def host_room(self) -> float:
        """What each rank may offload."""
        if self.host_memory is None:
            return math.inf
        return USABLE * self.host_memory / min(self.gpus, self.gpus_per_node)


@dataclass(frozen=True)
class Choice:
    """A layout, with how a run uses it. The fields are the keys of `oslo plan --json`."""

    tensor: int
    pipeline: int
    data: int
    zero: int | None = None  # its stage, or no DeepSpeed
    micro_batch: int = 1  # rows that go through the model at once
    checkpointing: bool = False
    fsdp: bool = False
    context: int = 1
    expert: int = 1  # a factor of `data`
    sequence: bool = False
    schedule: str = "1f1b"
    offloads_activations: bool = False  # only with checkpointing
    tile_size: int | None = None
    offloads_state: bool = False  # FSDP2 keeps weights, gradients and the optimizer's state on the host

    @property
    def sharers(self) -> int:
        """The ranks that hold the same dense weights, and between which ZeRO or FSDP2 divides their state."""
        return self.data * self.context

    @property
    def layout(self) -> Layout:
        return Layout(
            tensor_parallel_size=self.tensor,
            pipeline_parallel_size=self.pipeline,
            context_parallel_size=self.context,
            expert_parallel_size=self.expert,
            pipeline_schedule=self.schedule,
            sequence_parallel=self.sequence,
            offload_activations=self.offloads_activations,
            mlp_tile_size=self.tile_size,
            fsdp=self.fsdp,
            fsdp_cpu_offload=self.offloads_state,
        )

    @property
    def cut(self) -> Layout:
        """What decides a block's work on one rank: the ranks that divide it, and how it keeps its activations."""
        unstaged = replace(self.layout, pipeline_parallel_size=1, pipeline_schedule="1f1b")
        return replace(unstaged, fsdp=False, fsdp_cpu_offload=False)

    def micro_batches(self, job: Workload) -> int:
        """Of one replica, in a step."""
        return 1 if job.mode == "inference" else job.rows // self.data // self.micro_batch

    def settings(self, job: Workload, bucket: int) -> dict[str, Any]:
        """The fields of a `TrainConfig`, or for inference of a `DeployConfig`, or the arguments of TRL's script."""
        if job.runs_trl:
            return script_settings(job, self, bucket)
        source = {"model": job.model} | ({"model_args": {"revision": job.revision}} if job.revision else {})
        values = self._serving_settings(job) if job.mode == "inference" else self._training_settings(job, bucket)
        return source | values | ({"quantization": job.quantization} if job.quantization else {})

    def _serving_settings(self, job: Workload) -> dict[str, Any]:
        sizes = {"tensor_parallel_size": self.tensor, "pipeline_parallel_size": self.pipeline, "replicas": self.data}
        dtype = "bfloat16" if job.precision == "bf16" else "float32"
        return {**sizes, "max_batch_size": job.rows, "max_context": job.seq_len, "dtype": dtype}

    def _layout_settings(self) -> dict[str, Any]:
        """Those that `oslo train` and `oslo run` both take."""
        values: dict[str, Any] = {"tp": self.tensor, "pp": self.pipeline, "dp": self.data}
        values |= {"pipeline_micro_batch_size": self.micro_batch} if self.pipeline > 1 else {}
        return values | {SHORT_NAMES.get(name, name): value for name, value in self.layout.arguments().items()}

    def _training_settings(self, job: Workload, bucket: int) -> dict[str, Any]:
        values = self._layout_settings()
        if self.pipeline > 1:
            values |= {"batch_size": job.rows // self.data}
        else:
            values |= {"batch_size": self.micro_batch, "gradient_accumulation_steps": self.micro_batches(job)}
        values |= {"max_seq_len": job.seq_len, "precision": job.precision}
        values |= {"packing": True} if job.packing else {}
        values |= {"peft_type": "LoRA" if job.mode == "lora" else "ALL"}  # whatever the model's preset says
        values |= {"optimizer": "lomo"} if job.mode == "lomo" else {}
        values |= {"gradient_checkpointing": True} if self.checkpointing else {}
        if self.zero is not None:
            zero = {"stage": self.zero, "reduce_bucket_size": bucket}
            if self.zero == 3:  # so that it keeps no weight gathered for later
                zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_max_reuse_distance": 0}
            values["ds_config"] = {"zero_optimization": zero}
        return values

    def command(self, job: Workload, bucket: int) -> str:
        settings = self.settings(job, bucket)
        nodes = -(-job.gpus // job.gpus_per_node)
        if job.mode == "inference":
            return self._serving_command(job, settings, nodes)
        command = ["oslo", "train", "--data", "FILE", *_flags(settings)]
        if job.runs_trl:
            command = ["oslo", "run", *_flags(self._layout_settings()), *script_words(job, self, bucket)]
        if nodes == 1:
            return shlex.join(command)
        launcher = ["torchrun", "--nnodes", str(nodes), "--nproc-per-node", str(job.gpus_per_node)]
        launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "FIRST_MACHINE:29500", "-m"]
        return shlex.join([*launcher, *command])

    def _serving_command(self, job: Workload, settings: dict[str, Any], nodes: int) -> str:
        ranks = self.layout.replica_size
        if ranks <= job.gpus_per_node:  # the server spans no more than one machine
            settings["replicas"] = min(job.gpus, job.gpus_per_node) // ranks
            command = shlex.join(["oslo", "serve", settings.pop("model"), *_flags(settings)])
            return f"{command}  # on each of {nodes} machines" if nodes > 1 else command
        sizes = f"tensor_parallel_size={self.tensor}, pipeline_parallel_size={self.pipeline}"
        if job.quantization:
            from oslo.quantization.config import with_quantization

            fields = with_quantization({}, job.quantization, settings["dtype"])["quantization_config"]
            sizes += f", quantization_config={fields}"
        if job.revision:
            sizes += f", revision={job.revision!r}"
        call = f"from_pretrained_with_parallel({job.model!r}, {sizes}, dtype={settings['dtype']!r})"
        return f"oslo.AutoModelForCausalLM.{call}  # under torchrun, on {nodes} machines"


def _flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        words.append(f"--{name.replace('_', '-')}")
        if value is not True:  # a switch takes no value
            words.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return words
