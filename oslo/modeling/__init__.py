"""The mixin and the drop-in classes: orders the passes, and runs the result."""
