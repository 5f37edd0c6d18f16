"""One call of a sharded or fused model: its arguments, its state, and what the ranks agree on first."""
