"""What pools a row's keys in groups of tokens: an indexer, which chooses among the groups, and a compressor.

On plain rows such a module's own `forward` runs. In packed documents and on context ranks its formula does.

    groups.py       which tokens make a group, and the choice among groups
    indexers.py     the formula of each kind of indexer; compressor.py has DeepSeek-V4's two
    derivation.py   checks a formula against its module
    mixer.py        the part of a mixer that has such modules
"""
