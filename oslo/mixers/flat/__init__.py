"""What mixers see of a flat batch: one row of tokens, with a chunk from each of several requests and no padding.

`storage.py` holds what all requests keep between steps, and `cache.py` is one step's view of that.
"""
