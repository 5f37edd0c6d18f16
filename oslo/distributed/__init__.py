"""The mesh of ranks, collectives with gradients, shard records and random streams."""
