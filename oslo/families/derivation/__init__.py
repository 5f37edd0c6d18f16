"""Derives what a module computes, by running its own `forward` on a few tokens.

    stand_in.py   a copy of a module whose layers are cheap probes, so the real one may be sharded or have no weights
    trace.py      records the operations of one call as a graph
    mlp.py, mixture.py, block.py
                  read a formula off that graph, and keep it only if it gives the stand-in's own numbers
    surroundings.py
                  finds what else a block calls around its branches: hyper-connections, and experts of its own
    recall.py     remembers the answer for modules that are built alike

Each mixer has such a derivation in mixers/. Whatever does not fit a formula stays as it is.
"""
