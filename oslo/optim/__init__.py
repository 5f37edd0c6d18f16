"""The optimizers that oslo adds, and the state from which both trainers resume."""
