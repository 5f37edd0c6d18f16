"""The drop-ins for `transformers.Trainer` and the trainers that extend it."""
