"""Context parallelism (DeepSpeed-Ulysses): each rank holds a part of every row's tokens, except inside attention.

There the ranks exchange tokens for heads, so that each attends over whole rows with some of the heads.
"""
