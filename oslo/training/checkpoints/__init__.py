"""What a run writes to disk, and the rules for resuming from it."""
