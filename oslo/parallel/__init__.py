"""One folder for each kind of parallelism: its pass over the model, and what runs the result."""
