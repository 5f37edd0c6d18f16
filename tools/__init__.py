"""What builds oslo and checks it on a GPU machine. None of it is installed."""
