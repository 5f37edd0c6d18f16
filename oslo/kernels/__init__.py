"""Fused operations. Each has a PyTorch reference, a native kernel, and a function that picks between them."""

from oslo.kernels import native, selfcheck

native.checker = selfcheck
