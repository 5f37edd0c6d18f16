"""Tensor parallelism as in Megatron-LM: the pass (split.py), and the layers that it swaps in.

A branch (attention or an MLP) starts with column-parallel layers and ends with a row-parallel one. Megatron's two
operators stand around it:

    f: identity forward, all-reduce backward    `sum_gradients`, or at a branch's start `Region`'s own
    g: all-reduce forward, identity backward    `sum_parts`
"""
