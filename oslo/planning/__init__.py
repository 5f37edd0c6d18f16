"""`oslo plan`: the memory, traffic and time of a job at each layout, without running it."""
