"""`oslo check` and the sweep, which compare a tiny sharded model with plain transformers."""
