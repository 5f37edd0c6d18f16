"""How a model is spread over ranks, and which of the ways do not go together. Importing it loads no torch.

Configs, flags and the planner all come to a `Layout`. Its refusals are in the words of
`from_pretrained_with_parallel`, and `reworded` puts them into those of a config or a command.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

if TYPE_CHECKING:
    import torch

    from oslo.distributed.mesh import Mesh

PipelineSchedule = Literal["1f1b", "interleaved", "zero_bubble"]
# Configs and commands take these too.
SHORT_NAMES = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "context_parallel_size": "cp",
    "expert_parallel_size": "ep",
}
_GATHERED_DTYPES = ("torch.float32", "torch.bfloat16", "torch.float16")


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


@contextmanager
def reworded(words: Mapping[str, str]) -> Iterator[None]:
    """In the message of a ValueError from the body, replaces each key of `words` by its value."""
    try:
        yield
    except ValueError as error:
        keys = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        raise ValueError(re.sub(rf"\b({keys})\b", lambda found: words[found[0]], str(error))) from None


@dataclass(frozen=True)
class Layout:
    """The fields are arguments of `from_pretrained_with_parallel`, whose docstring describes them."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1
    expert_parallel_size: int = 1
    micro_batch_size: int = 1
    pipeline_schedule: str = "1f1b"
    pipeline_split: Sequence[int] | None = None
    sequence_parallel: bool = False
    offload_activations: bool = False
    mlp_tile_size: int | None = None
    fsdp: bool = False
    fsdp_shard_size: int | None = None
    fsdp_param_dtype: "torch.dtype | None" = None
    fsdp_cpu_offload: bool = False
    split_latent_attention: bool = True
    split_recurrent_layers: bool = True
    split_shared_attention: bool = True
    router_bias_rate: float = 0.0
    resize_token_embeddings: int | None = None
    seed: int | None = None
    timeout: float = 600
    deployment: bool = False

    @classmethod
    def take_from(cls, kwargs: dict[str, Any]) -> Self:
        """Removes the layout's arguments from `kwargs`."""
        return cls(**{field.name: kwargs.pop(field.name) for field in fields(cls) if field.name in kwargs})

    def arguments(self) -> dict[str, Any]:
        """Those that ask for this layout: the fields that do not have their default."""
        return {name: value for name, value in vars(self).items() if value != getattr(Layout, name)}

    def __post_init__(self) -> None:
        for name in (*SHORT_NAMES, "micro_batch_size"):
            check_positive(name, getattr(self, name))
        for name in ("resize_token_embeddings", "mlp_tile_size", "fsdp_shard_size"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        for name in (field.name for field in fields(self) if field.type is bool and field.name != "deployment"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.seed is not None and not isinstance(self.seed, int):
            raise ValueError(f"seed must be a whole number or None, not {self.seed!r}.")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        rate = self.router_bias_rate
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
            raise ValueError(f"router_bias_rate must be 0, or a positive number such as 0.001, not {rate!r}.")
        if self.pipeline_schedule not in (schedules := get_args(PipelineSchedule)):
            raise ValueError(f"pipeline_schedule must be one of {schedules}, not {self.pipeline_schedule!r}.")
        if repr(self.fsdp_param_dtype) not in ("None", *_GATHERED_DTYPES):
            raise ValueError(f"fsdp_param_dtype must be a dtype such as torch.bfloat16, not {self.fsdp_param_dtype!r}.")
        self.check()

    def check(
        self, replicas: int | None = None, zero_stage: int | None = None, has_lomo: bool = False, serves: bool = False
    ) -> None:
        """Refuses what does not go together, whatever the model.

        Args:
            replicas: their number, if it is known.
            zero_stage: DeepSpeed's, or None without DeepSpeed.
            has_lomo: whether the optimizer is LOMO or AdaLomo.
            serves: whether workers hold the model, as with `deployment=True`.
        """
        has_stages = self.pipeline_parallel_size > 1
        has_experts = self.expert_parallel_size > 1
        has_deepspeed = zero_stage is not None
        lomo = "LOMO stores no gradient, so it does not work with"
        conflicts = {
            **{
                f"{name} is an option of FSDP2. Pass fsdp=True as well.": bool(getattr(self, name)) and not self.fsdp
                for name in ("fsdp_shard_size", "fsdp_param_dtype", "fsdp_cpu_offload")
            },
            **{
                f"{name}={size} must divide the number of replicas, which is {replicas}.": replicas % size > 0
                for name in ("fsdp_shard_size", "expert_parallel_size")
                if replicas and (size := getattr(self, name))
            },
            "fsdp=True and DeepSpeed both shard the replicas' state. Leave one of them out.": (
                has_deepspeed and self.fsdp
            ),
            "DeepSpeed would mix different experts. With expert_parallel_size, use fsdp=True in place of DeepSpeed.": (
                has_deepspeed and has_experts
            ),
            "ZeRO stage 3 does not work with pipeline stages. Use stage 0, 1 or 2, or pipeline_parallel_size=1.": (
                zero_stage == 3 and has_stages
            ),
            f"{lomo} pipeline stages, which add up gradients over micro-batches. Use tensor_parallel_size.": (
                has_lomo and has_stages
            ),
            f"{lomo} fsdp=True. Use ZeRO stage 3 in DeepSpeed.": has_lomo and self.fsdp,
            f"{lomo} expert_parallel_size. Use tensor_parallel_size, which divides the experts too.": (
                has_lomo and has_experts
            ),
            "deployment=True runs one replica, and decoding divides no rows. Use tensor_parallel_size, which divides "
            "the experts too, in place of context_parallel_size and expert_parallel_size.": (
                serves and (has_experts or self.context_parallel_size > 1)
            ),
            "Workers load the weights themselves. Pass deployment=True to from_pretrained_with_parallel.": (
                self.deployment
            ),
        }
        for refusal, applies in conflicts.items():
            if applies:
                raise ValueError(refusal)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the tensor, pipeline, context and expert axes."""
        return tuple(getattr(self, name) for name in SHORT_NAMES)

    @property
    def replica_size(self) -> int:
        """The ranks that are given the same batch."""
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.context_parallel_size

    @property
    def fewest_ranks(self) -> int:
        """The number of processes must be a multiple of this."""
        return self.replica_size * self.expert_parallel_size

    @property
    def splits_tokens(self) -> bool:
        return self.sequence_parallel and self.tensor_parallel_size > 1

    @property
    def features(self) -> list[str]:
        """Those of `verified.FEATURES` that the layout uses."""
        is_used = {
            "tensor": self.tensor_parallel_size > 1,
            "sequence": self.splits_tokens,
            "pipeline": self.pipeline_parallel_size > 1,
            "context": self.context_parallel_size > 1,
            "expert": self.expert_parallel_size > 1,
        }
        return [feature for feature in is_used if is_used[feature]]

    def mesh(self) -> "Mesh":
        """Joins the other processes. Call it on every rank."""
        from oslo.distributed.mesh import Mesh  # and with it, torch

        tensor, pipeline, context, expert = self.sizes
        mesh = Mesh.create(tensor, pipeline, timedelta(seconds=self.timeout), context, expert)
        self.check(replicas=mesh.data.size)
        return mesh
