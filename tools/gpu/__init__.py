"""`make gpu-bundle` and `make gpu-check`. docs/gpu.md describes both."""
