"""One folder for each kind of parallelism: the code that rewrites the model for it, and what runs the result."""
