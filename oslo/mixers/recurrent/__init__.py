"""What delta nets, Mamba-2 and short convolutions share. Each of those is one file beside this folder.

sections = the first layers' outputs, cut by what they hold       token by token
y = recurrence(convolution(the first sections), the others)       over whole rows, head by head
output = out(gated norm(y, the last section))                     token by token

formula.py      the terms for that
derivation.py   finds a module's formula among the candidates, and checks it against the module
forward.py      computes it: with documents, a cache, or a rank's share of the heads or the tokens
mixer.py        the `Mixer`, which divides it by head
"""
