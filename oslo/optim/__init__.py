"""The optimizers that oslo adds."""
