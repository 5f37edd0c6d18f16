"""Each head's loss, computed over micro-batches and slices of the vocabulary."""
