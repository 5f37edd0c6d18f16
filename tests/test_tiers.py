"""The quick tier keeps every pair of options."""

from itertools import combinations, product

from tests.support.models import Layout
from tests.support.tiers import covering


def test_a_product_shrinks_and_loses_no_pair():
    every = list(product([1, 2], [1, 2], ["1f1b", "interleaved"], "abcd", [False, True]))
    cases = [{"layout": Layout(t, p, 1, schedule), "engine": e, "fused": f} for t, p, schedule, e, f in every]
    chosen = [every[index] for index in covering(cases)]
    assert len(chosen) <= len(every) / 4
    for first, second in combinations(range(5), 2):
        assert {(case[first], case[second]) for case in chosen} == {(case[first], case[second]) for case in every}


def test_a_list_of_single_values_stays_whole():
    assert covering([{"text": text} for text in "abc"]) == {0, 1, 2}
