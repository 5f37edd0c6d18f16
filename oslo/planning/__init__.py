"""Checks an architecture at a tiny size before it is run at its real one."""
