"""The methods that oslo adds to a transformers model."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    StoppingCriteriaList,
)

from oslo import call_context
from oslo.checkpoint.save import ModelSave, save_whole_model
from oslo.compat.drafting import DraftsWithPlainLayers
from oslo.compat.mixins import with_mixin
from oslo.compat.peft import without_adapters
from oslo.compat.transformers_private import (
    EditsGeneration,
    auto_model_class,
    drop_hub_kernels,
    is_saved_by_transformers,
    takes_config,
)
from oslo.decoding.install import Weights, check_weights, install_decoder, remove_decoders
from oslo.distributed.layout import check_positive
from oslo.distributed.random import follow_first_rank
from oslo.families import anatomy_of, verified
from oslo.fusion.fuse import fuse, fuse_vocabulary, refuse_late_patch, replaced_classes, unfuse
from oslo.fusion.ngram_blocking import with_fused_ngram_blocking
from oslo.mixers import blocks_of
from oslo.mixers.rows import follow_rows
from oslo.modeling import proof
from oslo.modeling.loading import ParallelLoadingMixin
from oslo.modeling.summary import summary
from oslo.optim.slices import check_optimizer
from oslo.parallel.data import deepspeed_setup, detect
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.ddp import names_outside_ddp
from oslo.parallel.data.deepspeed import PassThrough
from oslo.parallel.data.engine import Engine
from oslo.parallel.tensor import exposure
from oslo.runtime import capture, images, optimizer_steps
from oslo.runtime.agreement import StopTogether, agree
from oslo.runtime.batch import by_name, check_indices, to_device
from oslo.runtime.losses.scoring_head import ScoringHead, score_tokens
from oslo.runtime.mask_probe import MaskVerdict
from oslo.runtime.one_token import decode_step, is_static_decoding, run_call, token_loop
from oslo.runtime.refusals import check_generation
from oslo.runtime.state import ParallelModel

if TYPE_CHECKING:
    from transformers.generation.continuous_batching.requests import GenerationOutput


class ParallelMixin(ParallelLoadingMixin, ParallelModel):
    """Leaves the model exactly as transformers made it until it is sharded or fused."""

    @classmethod
    def _class_for(cls, config: PreTrainedConfig) -> type[Self]:
        is_own = any(takes_config(cls, one) for one in (config, config.get_text_config()))
        if not is_own and not _borrows(cls, config):
            raise ValueError(
                f"{cls.__name__} cannot load a model of type {config.model_type!r}. "
                "Use that model's own class, or an AutoModel class."
            )
        return cls

    @staticmethod
    def _drop_in(cls: type) -> type["ParallelMixin"]:
        """For the code below this module, which builds a tiny model with another head."""
        return drop_in(cls)

    def _overridden(self, name: str) -> Callable[..., Any]:
        """The function that this mixin's method of that name overrides."""
        return getattr(super(), name).__func__

    @cached_property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        return names_outside_ddp(self, self)

    @property
    def device(self) -> torch.device:
        """Where the model computes, even if FSDP2 keeps its weights on the host."""
        units = None if self._placement is None else self._placement.units
        return self._placed().mesh.device if units is not None and units.options.cpu_offload else super().device

    def gpu_modules(self) -> Self:
        """Prepares the model's parameters and this process for DeepSpeed, on any device.

        Returns:
            This model.
        """
        if self._placement is not None:
            deepspeed_setup.mark_parameters(self)
            deepspeed_setup.prepare_process(self._placement.mesh)
        return self

    def gpu_parameters(self) -> list[nn.Parameter]:
        """Lists the parameters for `deepspeed.initialize`.

        Returns:
            Those that this rank holds.
        """
        return list(self.parameters())

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        # An engine lists the parameters before it overwrites them with those of its group's first rank.
        if self._placement is not None and not torch.compiler.is_compiling():
            if self._is_sharded or self._has_fsdp:
                detect.check_new_wrapper(self, self._placement.mesh, self._has_fsdp)
            detect.adopt_new_deepspeed(check_optimizer)
            exposure.before_listing()
        return super().named_modules(*args, **kwargs)

    def summary(self) -> str:
        """Describes what oslo has made of the model.

        Returns:
            A few lines: the layout, the dtype, how each kind of block is split and fused, and each fallback's cost.
        """
        return summary(engine_of(self))

    def set_micro_batch_size(self, micro_batch_size: int) -> None:
        """Changes the pipeline's micro-batches. Call it on every rank.

        Args:
            micro_batch_size: how many rows go through a stage at once.
        """
        check_positive("micro_batch_size", micro_batch_size)
        self._placed().micro_batch_size = micro_batch_size

    @exposure.plain_weights()
    def fuse(self, modules: Iterable[type] | None = None, weights: Weights | None = None) -> Self:
        """Swaps in the fused kernels. Parameters stay as they are.

        Args:
            modules: the classes of the modules to fuse; by default all that can be.
            weights: "int8" makes decoding on a CPU read 8-bit copies of the weights. Prompts and training do not.

        Returns:
            This model.
        """
        check_weights(weights)
        if isinstance(modules, type):
            modules = [modules]
        classes = None if modules is None else list(modules)
        drop_hub_kernels(self)
        with without_adapters(self) as adapted:
            anatomy = anatomy_of(self)
            verified.require(self.config, ["fused"])
            proof.for_fusing(self)
            blocks = blocks_of(anatomy)
            if self._placement is None:
                self._following = follow_rows(anatomy, blocks)
            fuse(self, blocks, classes, adapted)
            if classes is None or any(isinstance(self, cls) for cls in classes):
                self._fuses_head = True
                fuse_vocabulary(anatomy)
                self._mask_verdict = MaskVerdict(self)
            self._replaced_classes = replaced_classes(self)
        self._decoder = install_decoder(anatomy, self.mpu, weights)
        return self

    def unfuse(self) -> Self:
        """Puts transformers' own modules back.

        Returns:
            This model.
        """
        unfuse(self)
        remove_decoders(self)
        self._fuses_head = False
        self._mask_verdict = None
        self._replaced_classes = frozenset()
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], PassThrough):
            return args[0].losses  # DeepSpeed has to see each micro-batch's losses come out of its engine's forward
        # A class may have been patched since fuse(). The ranks of a split model check that together, in `agree`.
        if not self._is_sharded and not torch.compiler.is_compiling():
            refuse_late_patch(self._replaced_classes)
        if torch.compiler.is_compiling() and is_static_decoding(self._placement, kwargs):
            return decode_step(self._placement, super().forward, args, kwargs)
        has_own_loss = "loss_fn" in kwargs or call_context.current.head is not None
        if self._placement is None and not self._fuses_head and not has_own_loss:
            kwargs.pop("output_logits", None)
            return super().forward(*args, **kwargs)
        if self._placement is not None and self._placement.router_biases is not None:
            optimizer_steps.watch(self)
        batch = by_name(type(self).forward, args, kwargs)
        if not self._is_sharded or call_context.current.generating_model is self:
            return run_call(self, super().forward, batch)
        with exposure.plain_weights():
            return run_call(self, super().forward, batch)

    def token_log_probs(
        self, input_ids: Tensor | None = None, *, labels: Tensor, temperature: float = 1.0, **inputs: Any
    ) -> Tensor:
        """Each next label's log-probability, without holding all the logits. Call it on every rank of a replica.

        Args:
            input_ids: (rows, length).
            labels: (rows, length), not shifted, as for the model's own loss. -100 marks those to ignore.
            temperature: divides the logits.
            **inputs: the model's other arguments, such as `attention_mask`.

        Returns:
            (rows, length - 1) in fp32: `log p(labels[:, t + 1] | input_ids[:, :t + 1])`, and 0 where that label is
            ignored. It has a graph, unless there are stages.
        """
        if hasattr(self, "has_virtual_tokens"):
            raise ValueError(
                "token_log_probs would leave out this adapter's virtual tokens. Call the adapted model, and take "
                "log_softmax of its logits."
            )
        if input_ids is not None:
            inputs["input_ids"] = input_ids
        output = score_tokens(self, ScoringHead(self, temperature), {**inputs, "labels": labels})
        assert output.log_probs is not None
        return output.log_probs

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips the gradients by the whole model's norm. Call it on every rank.

        Args:
            max_norm: the largest 2-norm that all the gradients together may have.

        Returns:
            The norm before clipping.
        """
        engine = engine_of(self)
        norm = engine.grad_norm()
        engine.clip_gradients(max_norm, norm)
        return norm

    def save_pretrained_with_parallel(
        self, save_directory: str | os.PathLike[str], save_with_merging: bool = False, **kwargs: Any
    ) -> None:
        """Writes a checkpoint that loads at any layout. Call it on every rank.

        A model that is not parallel has nothing to split, and saves a plain Hugging Face folder.

        Args:
            save_directory: the folder, whose checkpoint is replaced atomically.
            save_with_merging: write a plain Hugging Face folder, in place of each rank's part.
            **kwargs: those of `save_pretrained`. With merging, `dtype` casts the weights as they are written.
        """
        if self._placement is None:
            super().save_pretrained(save_directory, **kwargs)
            return
        if kwargs.get("state_dict") is not None:
            raise ValueError("A parallel model saves its own weights, gathered from all ranks. Leave state_dict out.")
        read = engine_of(self).gathered_value
        mesh = self._placement.mesh
        ModelSave(self, mesh, save_with_merging, kwargs).write(mesh, read, Path(save_directory))

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Writes a plain Hugging Face folder with the whole model. If it is sharded, call this on every rank.

        Args:
            save_directory: the folder to write.
            *args, **kwargs: transformers' own, such as `max_shard_size`.
        """
        options = by_name(self._overridden("save_pretrained"), (save_directory, *args), kwargs)
        is_partitioned = options.get("state_dict") is None and engine_of(self).partitions_weights
        if self._is_sharded or self._has_fsdp or (self._placement is not None and is_partitioned):
            self.save_pretrained_with_parallel(save_with_merging=True, **options)
        elif self._placement is None or is_saved_by_transformers(self):
            super().save_pretrained(save_directory, *args, **kwargs)
        elif self.should_save_on_this_rank(options.get("is_main_process", True)):
            save_whole_model(self, Path(save_directory), options)

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_sharded:  # a sharded model is tied already, and may hold only one of the layers
            super().tie_weights(*args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        if self._placement is not None:
            raise ValueError("Resize the vocabulary while loading: pass resize_token_embeddings=N with the layout.")
        return super().resize_token_embeddings(*args, **kwargs)


class GeneratingMixin(ParallelMixin, EditsGeneration, DraftsWithPlainLayers):
    """For the classes that have `generate`."""

    def generate(
        self, inputs: Tensor | None = None, *args: Any, fused_no_repeat_ngram_blocking: bool = False, **kwargs: Any
    ) -> Any:
        """Runs transformers' `generate`. Every rank of a replica gets the same result.

        Args:
            inputs, *args, **kwargs: transformers' own.
            fused_no_repeat_ngram_blocking: runs `no_repeat_ngram_size` in the native kernel.

        Returns:
            What transformers' does.
        """
        if fused_no_repeat_ngram_blocking:
            kwargs = by_name(self._overridden("generate"), (inputs, *args), kwargs)
            args = ()
            inputs = kwargs.pop("inputs")
            kwargs["logits_processor"] = with_fused_ngram_blocking(kwargs.get("logits_processor"))
        with call_context.using(is_in_generate=True):
            return self._generate_on_ranks(inputs, args, kwargs)

    def _generate_on_ranks(self, inputs: Tensor | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        placement = self._placement
        if placement is None:
            return super().generate(inputs, *args, **kwargs)
        mesh = placement.mesh
        given = inputs  # which may be on the host, where the checks wait for no GPU
        batch = to_device({"inputs": inputs, **kwargs}, mesh.device)
        inputs = batch.pop("inputs")
        engine = engine_of(self)
        replicas_move_together = mesh.data.size > 1 and (engine.partitions_weights or mesh.expert.size > 1)
        if replicas_move_together:
            batch.setdefault("synced_gpus", True)  # a replica that has finished must go on lending its weights
        if placement.is_sharded or replicas_move_together:
            check_generation(
                self, by_name(self._overridden("generate"), (inputs, *args), kwargs), replicas_move_together
            )
        generate = partial(super().generate, inputs, *args, **images.for_this_stage(placement, batch))
        if not placement.is_sharded:
            return _with_weights(engine, generate)

        prompt = kwargs if given is None else {**kwargs, self.main_input_name: given}
        images.check(self, prompt, splits_tokens=False)
        agree(self, prompt, is_generating=True)
        check_indices(prompt, placement.vocab_size, {})
        follow_first_rank(mesh.replica, mesh.device)
        checks: list[Callable[[], None]] = []
        with call_context.using(generating_model=self, checks_after_generating=checks), exposure.plain_weights():
            output = _with_weights(engine, generate)
        for check in checks:
            check()
        return output

    def generate_batch(  # type: ignore[override]  # transformers takes any keyword, and reads only the last one here
        self,
        inputs: list[list[int]],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        *,
        max_new_tokens: int | None = None,
    ) -> "dict[str, GenerationOutput]":
        """transformers' method, on oslo's engine. Call it on every rank, and all those of a replica get the results.

        Args:
            inputs: the prompts' tokens. Replicas may have different ones.
            generation_config: by default the model's.
            continuous_batching_config: its `max_requests_per_batch`, `max_batch_tokens`, `num_blocks`, `page_size`,
                `allow_block_sharing`, `return_logprobs` and `seed` are followed. The rest tune transformers' engine.
            record_timestamps: whether a result has the time of each token.
            progress_bar: whether the first rank shows one.
            persistent_manager: has no effect, and neither has `warmup`. The cache is freed when the call ends.
            max_new_tokens: in place of the config's. With neither, an answer may fill the context.

        Returns:
            By `req_0`, `req_1` and so on, in order. Further answers to a prompt come before it, as `req_0__child#0`.
        """
        engine = importlib.import_module("oslo.inference.generate_batch")  # which is built on this package
        config = generation_config or self.generation_config
        batching = continuous_batching_config or config.continuous_batching_config
        batching = batching or ContinuousBatchingConfig(disable_nccl_graph_mixing=False)  # or it sets NCCL's variable
        return engine.generate_batch(self, inputs, config, batching, record_timestamps, progress_bar, max_new_tokens)

    def _token_loop(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        loop = token_loop(self, stock)
        if loop is stock or not capture.has_graphs(self.device):
            return loop
        graphed = importlib.import_module("oslo.inference.graphed_loop")  # which is built on this package
        return partial(graphed.generate_tokens, self, loop)

    def _edit_stopping_criteria(self, criteria: StoppingCriteriaList) -> StoppingCriteriaList:
        if not self._is_sharded:
            return criteria
        together = StopTogether(criteria, self._placed().mesh.replica)
        if (checks := call_context.current.checks_after_generating) is not None:
            checks.append(together.check)
        return together


def drop_in(cls: type) -> type[ParallelMixin]:
    """The subclass of one of transformers' model classes that has oslo's methods."""
    if issubclass(cls, ParallelMixin):
        return cls
    return with_mixin(GeneratingMixin if issubclass(cls, GenerationMixin) else ParallelMixin, cls)


def _borrows(cls: type, config: PreTrainedConfig) -> bool:
    """Some types have a config of their own, and another family's classes."""
    found = auto_model_class(AutoModelForCausalLM, config)
    return found is not None and found.__module__ == cls.__module__


@torch.no_grad()
def _with_weights(engine: Engine, generate: Callable[[], Any]) -> Any:
    """`generate` also calls parts of the model, such as its encoder, whose weights FSDP2 has to gather first."""
    engine.before_call()
    return engine.with_weights(generate)
