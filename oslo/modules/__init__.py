"""Working with modules that other libraries define: extending one instance, and their private attributes."""
