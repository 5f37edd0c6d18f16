"""Decoding on a CPU in native calls: a token goes through all of a rank's blocks at once. See docs/decoding.md."""
