"""What `make gpu-check` runs beside the other tests. They download nothing, and run on the CPU if there is no GPU."""
