"""The tensor pass, and the layers that it swaps in."""
