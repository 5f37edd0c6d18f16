"""peft's adapters on a sharded or fused model."""
