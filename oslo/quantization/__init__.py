"""Quantized weights: bitsandbytes' formats on a rank's slices, and checkpoints that are stored quantized.

`convert.py` is the pass, `layer.py` the layer that it leaves, and `formats.py` the arithmetic.
See docs/quantization.md.
"""
