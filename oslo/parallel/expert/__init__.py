"""Expert parallelism: replicas divide the experts, and send each token to the replicas that hold its experts."""
