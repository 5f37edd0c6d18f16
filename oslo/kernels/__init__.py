"""Fused operations. Each has a PyTorch reference, a native kernel, and a function that picks between them."""
