"""The mixin and the drop-in classes, which apply the passes in order."""
