"""Rank processes that run what they are handed."""
