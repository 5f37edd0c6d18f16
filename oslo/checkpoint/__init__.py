"""Slices of weights, to and from disk."""
