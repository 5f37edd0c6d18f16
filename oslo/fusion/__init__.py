"""The fuse pass (fuse.py), and the mixins that it gives to a model's modules so that they run on oslo's kernels."""
