"""Context parallelism (DeepSpeed-Ulysses): each rank holds a part of every row's tokens, except inside a mixer.

There the ranks exchange tokens for heads, so that each mixes whole rows with some of the heads.
"""
