"""The two ways to make a parallel model, which model classes and `AutoModel*` share."""

import os
from typing import Any

from transformers import PreTrainedConfig

from oslo.modeling import build, deployed


class Loads:
    @classmethod
    def _class_for(cls, config: PreTrainedConfig) -> type:
        """The class to build."""
        raise NotImplementedError

    @classmethod
    def from_pretrained_with_parallel(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Loads this rank's part of a checkpoint, and reads nothing else. Call it on every rank.

        Args:
            pretrained_model_name_or_path: a hub name, a Hugging Face folder or a split checkpoint.
            tensor_parallel_size: ranks that share each layer, up to the number of attention heads.
            pipeline_parallel_size: stages, up to the number of blocks.
            micro_batch_size: rows in each pipeline micro-batch.
            pipeline_schedule: "1f1b"; or "interleaved" or "zero_bubble", with two chunks of blocks on each stage.
            pipeline_split: blocks in each stage or chunk; by default balanced by cost, head included.
            sequence_parallel: in training, tensor ranks also divide the tokens between attention and MLP.
            resize_token_embeddings: a new vocabulary size.
            seed: for new weights and for torch's generators; by default rank 0 draws one for all.
            timeout: seconds, for every process group.
            deployment: needs no launcher. Workers hold the weights, and the result passes calls on to them.
            **kwargs: `from_pretrained`'s own, such as `dtype`, `revision` and config overrides.
        """
        if kwargs.pop("deployment", False):
            return deployed.from_pretrained(cls, pretrained_model_name_or_path, kwargs)
        return build.from_pretrained(cls._class_for, pretrained_model_name_or_path, kwargs)

    @classmethod
    def from_config_with_parallel(cls, config: PreTrainedConfig, **kwargs: Any) -> Any:
        """Like `from_pretrained_with_parallel`, with new weights. One `seed` gives the same ones at every layout."""
        if kwargs.pop("deployment", False):
            return deployed.from_config(cls, config, kwargs)
        return build.from_config(cls._class_for, config, kwargs)
