"""Extending other libraries' modules, and every use of their private attributes."""
