"""Fused operations. Each file has a PyTorch reference, a native kernel, and a function that picks between them.

In shapes, `features` is the last dimension of an operation that works on any size, and `...` is any leading ones.
"""
