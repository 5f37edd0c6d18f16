"""Each head's loss, computed over micro-batches and slices of the vocabulary.

`runtime/scoring.py` chooses the loss for a call. A language model's is in lm_loss.py.
"""
