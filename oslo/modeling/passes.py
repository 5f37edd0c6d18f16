"""Rewrites a model for a layout, once, when it is loaded. As in a compiler, each rewrite is called a pass.

The order is pipeline, tensor, expert, context, quantization, data parallel, and then this rank's weights are read.
`fuse()` comes later.
"""

import torch
from torch import nn
from transformers import PreTrainedModel

from oslo.checkpoint import load
from oslo.checkpoint.initialize import Initializer
from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh, sharding_meshes
from oslo.distributed.shard import record_whole
from oslo.families import anatomy_of, verified
from oslo.families.describe import pin
from oslo.kernels.plain_linear import postpone_weight_gradients
from oslo.mixers import blocks_of
from oslo.mixers.attention.shared import SharedAttention
from oslo.mixers.latent_attention import LatentAttention
from oslo.mixers.mamba1 import Mamba1
from oslo.mixers.recurrent.mixer import RecurrentMixer
from oslo.mixers.rows import follow_rows
from oslo.modeling.summary import note_blocks
from oslo.parallel.activations.offload import check_offloading, offload_inputs
from oslo.parallel.activations.tiles import check_tiling, tile_mlps
from oslo.parallel.balancing import RouterBiases, find_biases, take_biases
from oslo.parallel.context.decoder import split_context
from oslo.parallel.data import deepspeed_setup, fsdp_weights
from oslo.parallel.data.fsdp import FsdpEngine
from oslo.parallel.data.fsdp_units import FsdpOptions, Units
from oslo.parallel.expert import check_experts, split_experts
from oslo.parallel.pipeline.cuts import check_code, check_sharing, check_stack, check_stages
from oslo.parallel.pipeline.orders import chunk_owners
from oslo.parallel.pipeline.split import keep_stage, receive_shared
from oslo.parallel.tensor.exposure import SliceGuard
from oslo.parallel.tensor.split import check_tensors, split_tensors
from oslo.quantization.config import check_shardable
from oslo.quantization.convert import Quantization
from oslo.runtime import optimizer_steps
from oslo.runtime.context_probe import check_context
from oslo.runtime.gradients import Gradients
from oslo.runtime.losses.tasks import task_of
from oslo.runtime.state import ParallelModel, Placement
from oslo.runtime.state_dicts import guard_state_dicts


def check_layout(model: PreTrainedModel, layout: Layout) -> None:
    """Raises if the model cannot have the layout. Takes the whole model, with or without weights."""
    anatomy = anatomy_of(model)
    config = model.config
    stages = layout.pipeline_parallel_size
    if layout.tensor_parallel_size > 1 or stages > 1 or layout.expert_parallel_size > 1 or layout.fsdp:
        check_shardable(model)
    if layout.features and anatomy.family.refuse and (reason := anatomy.family.refuse(config)):
        raise ValueError(f"This {config.model_type} model cannot be sharded: {reason}.")
    divides_blocks = layout.tensor_parallel_size > 1 or layout.expert_parallel_size > 1 or layout.mlp_tile_size
    blocks = blocks_of(anatomy) if divides_blocks else []
    if layout.tensor_parallel_size > 1:
        check_tensors(anatomy, blocks, layout.tensor_parallel_size, layout.splits_tokens)
    chunks = len(chunk_owners(layout.pipeline_schedule, stages)) if stages > 1 else 1
    if stages > 1 or layout.pipeline_split is not None:
        check_stages(len(check_stack(anatomy)), stages, chunks, layout.pipeline_split)
    if stages > 1:
        check_code(anatomy)
        check_sharing(anatomy)
    if layout.splits_tokens and (config.is_encoder_decoder or getattr(config, "add_cross_attention", False)):
        raise ValueError("sequence_parallel does not cover cross-attention. Leave it out.")
    if layout.splits_tokens and anatomy.has_layerdrop:
        raise ValueError("sequence_parallel does not work with layerdrop. Leave one of them out.")
    if stages > 1 and task_of(model) is None:
        raise ValueError(
            f"{type(model).__name__} has a forward or a loss of its own, so oslo cannot tell how to add up its "
            "loss over micro-batches. Use tensor_parallel_size, or another head and a loss_fn."
        )
    if layout.expert_parallel_size > 1:
        check_experts(anatomy, blocks, layout.expert_parallel_size, layout.tensor_parallel_size)
    if layout.context_parallel_size > 1:
        check_context(anatomy, layout.context_parallel_size, layout.tensor_parallel_size)
    if layout.offload_activations:
        check_offloading(anatomy.local_blocks)
    if layout.mlp_tile_size:
        check_tiling(model, blocks)
    if layout.router_bias_rate and not verified.is_checking():  # a tiny model takes no step
        find_biases(model)
    if layout.fsdp:
        fsdp_weights.check_parameters(model)
    if layout.fsdp and anatomy.has_layerdrop:
        raise ValueError("With layerdrop, FSDP2's replicas would gather different blocks. Turn it off, or use DDP.")
    verified.require(config, layout.features)


def shard_and_fill(
    model: ParallelModel,
    layout: Layout,
    mesh: Mesh,
    seed: int,
    matching: load.Matching | None,
    stays_on_host: bool = False,
) -> None:
    """Takes a model on the meta device. Weights that `matching` does not find in a checkpoint start from `seed`."""
    initializer = Initializer(model, seed)
    quantization = Quantization(model, matching or initializer)
    _run_passes(model, layout, mesh, quantization)
    model._placed().is_on_host = stays_on_host
    weights_device = torch.device("cpu") if layout.fsdp_cpu_offload or stays_on_host else mesh.device
    quantization.fill(model, mesh.device, weights_device)
    load.fill(model, matching, initializer, mesh.device, weights_device)
    _prepare_engine(model, mesh)


def shard_in_memory(model: ParallelModel, layout: Layout, mesh: Mesh) -> None:
    """Takes a model that has its weights, the same ones on every rank."""
    quantization = Quantization(model)
    earlier_parameters = set(model.parameters())
    _run_passes(model, layout, mesh, quantization)
    quantization.fill(model, mesh.device, mesh.device)
    model.to(mesh.device)
    _prepare_engine(model, mesh)
    if mesh.tensor.size > 1 or mesh.expert.size > 1 or layout.fsdp:
        optimizer_steps.note_replaced(earlier_parameters - set(model.parameters()))


def _run_passes(model: ParallelModel, layout: Layout, mesh: Mesh, quantization: Quantization) -> None:
    blocks = [block for stack in anatomy_of(model).stacks.values() for block in stack]
    biased = take_biases(model) if layout.router_bias_rate else []
    shard(model, layout, mesh)
    quantization.replace_weights(model, layout.fsdp)
    if biased:
        model._placed().router_biases = RouterBiases(model, biased, layout.router_bias_rate, mesh)
    if layout.fsdp:
        _shard_over_replicas(model, blocks, layout, mesh)


def shard(model: ParallelModel, layout: Layout, mesh: Mesh) -> None:
    """The passes that leave the model as one rank of a replica holds it."""
    anatomy = anatomy_of(model)
    vocab_size = anatomy.token_embedding.num_embeddings if anatomy.token_embedding else None
    block_runs = [list(stack) for stack in anatomy.stacks.values()]  # this rank's runs of consecutive blocks
    record_whole(model)
    blocks = blocks_of(anatomy)
    for block in blocks:
        pin(block)
    model._following = follow_rows(anatomy, blocks)
    by_layer = _bodies_split_by_layer(layout)
    note_blocks(anatomy, blocks, mesh.tensor.size, by_layer)

    stage = None
    if mesh.pipeline.size > 1:
        stage = keep_stage(anatomy, mesh, layout.pipeline_schedule, layout.pipeline_split)
        block_runs = [list(stage.blocks[chunk.start : chunk.stop]) for chunk in stage.own_chunks]
        blocks = [block for block in blocks if any(block.module in run for run in block_runs)]
    if mesh.tensor.size > 1:
        split_tensors(anatomy, blocks, mesh.tensor, block_runs if layout.splits_tokens else (), by_layer)
    if mesh.expert.size > 1:
        split_experts(blocks, mesh.expert)
    if mesh.context.size > 1:
        split_context(anatomy, stage)
    if layout.mlp_tile_size:
        tile_mlps(blocks, layout.mlp_tile_size, mesh)
    if layout.offload_activations:
        model.activation_checkpointing_enable()
        offload_inputs(anatomy.local_blocks)
    if stage is not None and not stage.is_plain:
        receive_shared(anatomy, stage)
    if stage is not None and stage.schedule == "zero_bubble":
        postpone_weight_gradients(stage.blocks)

    placement = model._placement = Placement(mesh, stage, layout.micro_batch_size, layout.splits_tokens, vocab_size)
    if mesh.holders.size > 1 or layout.fsdp:
        optimizer_steps.watch(model)
        gradients = placement.gradients = Gradients(model, mesh)
        if mesh.tensor.size > 1 and stage is None:  # stages refuse any call of a part of the model
            placement.guard = SliceGuard(model, mesh.tensor, gradients.after_base_model)
        elif stage is None and not layout.fsdp:
            model.base_model.register_forward_hook(gradients.after_base_model)
    if mesh.world.size > 1:
        guard_state_dicts(model, mesh)


def _bodies_split_by_layer(layout: Layout) -> tuple[type, ...]:
    by_head = {
        LatentAttention: layout.split_latent_attention,
        SharedAttention: layout.split_shared_attention,
        RecurrentMixer: layout.split_recurrent_layers,
        Mamba1: layout.split_recurrent_layers,
    }
    return tuple(kind for kind, is_by_head in by_head.items() if not is_by_head)


def _shard_over_replicas(model: ParallelModel, blocks: list[nn.Module], layout: Layout, mesh: Mesh) -> None:
    """The data-parallel pass, under FSDP2. `blocks` are those of the whole model."""
    placement = model._placed()
    device_mesh, expert_mesh = sharding_meshes(mesh, (layout.fsdp_shard_size or mesh.data.size) * mesh.context.size)
    options = FsdpOptions(device_mesh, layout.fsdp_param_dtype, layout.fsdp_cpu_offload, expert_mesh)
    fsdp_weights.cut_rows(model, options)
    on_this_stage = set(model.modules())
    placement.units = Units(model, [block for block in blocks if block in on_this_stage], options)
    if placement.stage is not None:
        placement.stage.compute_dtype = layout.fsdp_param_dtype


def _prepare_engine(model: ParallelModel, mesh: Mesh) -> None:
    """Runs once the weights have their values."""
    if model._has_fsdp:
        FsdpEngine(model).distribute()
    else:
        deepspeed_setup.mark_parameters(model)
        deepspeed_setup.prepare_process(mesh)
