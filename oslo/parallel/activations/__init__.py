"""Two ways to keep fewer activations on the device than gradient checkpointing does alone."""
