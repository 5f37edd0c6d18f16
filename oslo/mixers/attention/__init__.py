"""Softmax attention.

mixer.py        divides it by head; names.py finds its layers, and hooks.py has what a divided one needs
formula.py      what it computes; derivation.py reads that off a trace, and trial.py checks it
fused.py        computes the formula with the kernels
context.py      attention on context ranks, over whole_rows.py; selected.py likewise for an indexer's keys
written.py      the forms that no trace is read for, such as latent attention; written_trial.py checks one
"""
