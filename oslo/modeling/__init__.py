"""The mixin and the drop-in classes, which load a model and rewrite it for a layout."""
