"""The pipeline pass, and what runs a model across its stages."""
