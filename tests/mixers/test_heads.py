from hypothesis import given, settings
from hypothesis import strategies as st

from oslo.mixers.heads import deal_heads


@settings(derandomize=True, deadline=None, database=None)
@given(key_values=st.integers(1, 8), group=st.integers(1, 6), data=st.data())
def test_each_query_head_goes_to_one_rank_together_with_its_kv_head(key_values, group, data):
    queries = key_values * group
    dealt = deal_heads(queries, key_values, data.draw(st.integers(1, queries)))
    assert [head for heads in dealt for head in heads.heads] == list(range(queries))
    for heads in dealt:
        local_group = len(heads.heads) // len(heads.groups)
        served = [kv for kv in heads.groups for _ in range(local_group)]
        assert served and served == [head // group for head in heads.heads]
