"""The fuse pass, and the modules that it swaps in."""
