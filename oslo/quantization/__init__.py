"""Quantized weights: bitsandbytes' formats on a rank's slices, and checkpoints that are stored quantized.

`convert.py` is the pass, and `packing.py` and `layer.py` are the modules that it leaves. `formats.py` has bitsandbytes'
arithmetic, and `scaled.py` that of the published forms. `stored.py` reads both. See docs/quantization.md.
"""
