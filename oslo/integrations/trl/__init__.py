"""The subclasses of TRL's trainers that `oslo.trl` offers."""
