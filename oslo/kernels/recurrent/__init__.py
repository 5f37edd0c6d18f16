"""The operations of token mixers that carry a state from token to token: delta nets, Mamba-2 and short convolutions.

Tensors are token-major, and may be views of a wider projection. The operations share these keywords:

- `starts`: bool, (batch, length), True where a document begins. Nothing before a start reaches it or a later token.
  Give all the layers of a call the same tensor, and do not change it: a GPU waits once for each one that it sees.
- `state`: what earlier tokens left. It reaches the tokens before a row's first start, and is never written to.
- `returns_state`: whether to return the state after the last token. It is returned too whenever `state` is given.
- `is_native`: False asks for PyTorch's operations, which otherwise run only as a fallback, with a warning.
"""
