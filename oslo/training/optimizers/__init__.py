"""The optimizers that oslo adds, and the choice of one for a run."""
