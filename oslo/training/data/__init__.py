"""From records to the token batches of each replica."""
