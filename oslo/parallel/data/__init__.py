"""Data parallelism: the engines that average gradients over the replicas."""
