"""Which cases of a parametrized test `make test` runs: enough to hold every pair of its options' values.

The others are marked slow, and `make test-all` runs them. A parameter that is a named tuple or a dataclass, such as a
layout, counts as one option for each of its fields. Cases that repeat one check on a list of models or examples have no
options to pair: with `@pytest.mark.sampled(every=n)`, the last runs, and every nth before it.
"""

import dataclasses
from collections import defaultdict
from itertools import combinations_with_replacement

import pytest


def _options(params):
    for name, value in params.items():
        if hasattr(value, "_asdict"):
            fields = value._asdict()
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = vars(value)
        else:
            fields = {"": value}
        yield from ((name, field, repr(setting)) for field, setting in fields.items())


def covering(cases):
    """Takes each case's parameters, and returns the indices of a few that between them have all the pairs."""
    pairs = [set(combinations_with_replacement(_options(params), 2)) for params in cases]
    missing, chosen = set().union(*pairs), set()
    while missing:
        best = max(range(len(cases)), key=lambda index: len(pairs[index] & missing))
        chosen.add(best)
        missing -= pairs[best]
    return chosen


def mark_all_but_pairs_as_slow(items):
    tests = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            tests[item.path, item.originalname].append(item)
    for cases in tests.values():
        if sample := cases[0].get_closest_marker("sampled"):
            quick = range(len(cases) - 1, -1, -sample.kwargs["every"])
        else:
            quick = covering([item.callspec.params for item in cases])
        for index, item in enumerate(cases):
            if index not in quick:
                item.add_marker(pytest.mark.slow)


def slow_except(quick, values):
    """For `parametrize`, where a few of the values stand for the rest."""
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]
