"""Reads a block's modules, by its formula, into the tensors and numbers that the native step takes.

`block.py` reads a block, and has a file for each kind of body read that. `layers.py` has what they share.
"""
