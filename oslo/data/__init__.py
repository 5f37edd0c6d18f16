"""From text files to packed, blended and resumable batches of tokens."""

from oslo.data.blender import DatasetBlender
from oslo.data.loader import DistributedProxySampler, InfiniteDataLoader
from oslo.data.packed import DatasetForCausalLM
from oslo.data.preprocessor import DatasetPreprocessor

__all__ = [
    "DatasetBlender",
    "DatasetForCausalLM",
    "DatasetPreprocessor",
    "DistributedProxySampler",
    "InfiniteDataLoader",
]
