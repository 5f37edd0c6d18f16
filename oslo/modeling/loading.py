"""The two ways to make a parallel model, which model classes and `AutoModel*` share."""

import os
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

import oslo
from oslo.checkpoint.hub import hub_options_in, pinned, without
from oslo.compat.transformers_private import is_auto_model
from oslo.distributed.axis import Axis
from oslo.distributed.layout import Layout
from oslo.modeling import build
from oslo.modeling.adapted_source import adapter_folder, base_and_arguments, has_adapter
from oslo.modeling.deployed import DeployedModel, loading_call
from oslo.modeling.downloads import download, once_on_each_machine
from oslo.modeling.low_precision import dequantize_for_saved
from oslo.runtime.state import ParallelModel


def _world(kwargs: dict[str, Any]) -> Axis:
    return Layout.take_from(dict(kwargs)).mesh().world


class ParallelLoadingMixin:
    """Mixin that gives a class `from_pretrained_with_parallel` and `from_config_with_parallel`."""

    @classmethod
    def _class_for(cls, config: PreTrainedConfig) -> type[ParallelModel]:
        """The drop-in model class to build for the config."""
        raise NotImplementedError

    @classmethod
    def from_pretrained_with_parallel(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Loads this rank's part of a checkpoint, and reads nothing else. Call it on every rank.

        The processes form replicas of `tensor_parallel_size` x `pipeline_parallel_size` x `context_parallel_size` ranks
        each. All the ranks of a replica are given the same batch.

        Args:
            pretrained_model_name_or_path: a hub name, a Hugging Face folder or a split checkpoint. If it has an
                adapter, the result is what `oslo.load_peft_model` makes of its base.
            tensor_parallel_size: ranks that share each layer, up to the number of attention heads.
            pipeline_parallel_size: stages, up to the number of blocks.
            context_parallel_size: ranks that divide each row's tokens, and exchange them for heads around attention.
            expert_parallel_size: replicas that divide the experts and exchange tokens. It divides the number of
                replicas, which must then call the model together.
            micro_batch_size: rows in each pipeline micro-batch.
            pipeline_schedule: "1f1b"; or "interleaved" or "zero_bubble", with two chunks of blocks on each stage.
            pipeline_split: blocks in each stage or chunk; by default balanced by cost, head included.
            sequence_parallel: in training, tensor ranks also divide the tokens between attention and MLP.
            fsdp: shard the weights, gradients and optimizer state over the replicas, with FSDP2. The model then
                averages its own gradients, and needs no wrapper.
            fsdp_shard_size: shard within groups of this many replicas, and replicate across the groups (HSDP). By
                default all replicas are one group.
            fsdp_param_dtype: the dtype in which FSDP2 gathers the weights and computes. They are kept in their own.
            fsdp_cpu_offload: keep the shards and their gradients in the host's memory.
            offload_activations: turns gradient checkpointing on, and keeps each block's input in the host's memory.
            mlp_tile_size: MLPs and experts run on this many tokens at a time, and again in the backward pass.
            split_latent_attention: False has tensor ranks split latent attention layer by layer, and not by head.
            split_recurrent_layers: likewise for delta nets, Mamba-2 and short convolutions.
            split_shared_attention: likewise for indexed and compressed attention, and that which shares its keys.
            router_bias_rate: after each optimizer step, moves each expert's routing bias by this much toward an even
                load, counted over the global batch. See docs/layouts.md.
            resize_token_embeddings: a new vocabulary size.
            quantization_config: transformers' `BitsAndBytesConfig`. Each rank quantizes its own slices as it reads
                them. A checkpoint that is stored quantized needs none. See docs/quantization.md.
            quantize_experts: False has it leave stacked experts in the model's dtype.
            dequantize: for a checkpoint in FP8, MXFP4, NVFP4 or INT4. By default its weights are widened if they fit,
                and return to their stored form under an adapter. True keeps them wide, and False never widens them.
                A list has the ends of the names of the only modules to widen.
            seed: for new weights and for torch's generators; by default rank 0 draws one for all.
            timeout: seconds, for every process group.
            deployment: needs no launcher. Workers hold the weights, and the result passes calls on to them.
            **kwargs: `from_pretrained`'s own, such as `dtype`, `revision` and config overrides.

        Returns:
            This rank's part of the model, which is called as the whole is. With `deployment=True`, a `DeployedModel`.
        """
        source = os.fspath(pretrained_model_name_or_path)
        if kwargs.pop("deployment", False):
            return DeployedModel(*loading_call(cls, "from_pretrained_with_parallel", source, kwargs))
        kwargs |= pinned(source, hub_options_in(kwargs))
        if has_adapter(source, kwargs):
            return cls._with_adapter(source, kwargs)
        if kwargs.get("force_download"):
            once_on_each_machine(partial(download, source, kwargs), _world(kwargs))
            kwargs = without(kwargs, "force_download")
        return build.from_pretrained(cls._class_for, source, kwargs, is_auto_model(cls))

    @classmethod
    def _with_adapter(cls, source: str, kwargs: dict[str, Any]) -> nn.Module:
        """The source's base, with its adapter on top and frozen, as transformers leaves it."""
        folder = adapter_folder(source, hub_options_in(kwargs), _world(kwargs))
        base, base_arguments = base_and_arguments(source, kwargs)
        base_arguments.setdefault("dequantize", dequantize_for_saved(folder))
        model = cls.from_pretrained_with_parallel(base, **base_arguments)
        return oslo.load_peft_model(model, folder, kwargs.get("adapter_name", "default"))

    @classmethod
    def from_config_with_parallel(cls, config: PreTrainedConfig, **kwargs: Any) -> Any:
        """Builds this rank's part of a model with new weights. Call it on every rank.

        Args:
            config: the model's config.
            **kwargs: the layout arguments of `from_pretrained_with_parallel`, and `from_config`'s own, such as `dtype`.
                One `seed` gives the same weights at every layout.

        Returns:
            This rank's part of the model. With `deployment=True`, a `DeployedModel`.
        """
        if kwargs.pop("deployment", False):
            return DeployedModel(*loading_call(cls, "from_config_with_parallel", config, kwargs))
        return build.from_config(cls._class_for, config, kwargs)
