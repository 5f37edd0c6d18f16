"""Continuous batching over a paged cache: the scheduler, the runners and sampling. It knows nothing of HTTP."""
