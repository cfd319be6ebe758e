from bisect import bisect_right

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from shardflow.sort.cuts import cuts_of
from shardflow.sort.forms import PICKLES
from shardflow.sort.rows import KeyField, RowType

ROW_TYPE = RowType(PICKLES, (KeyField(0, pa.string(), False), KeyField(1, pa.int64(), False)))
ROWS = st.tuples(st.text("ab", max_size=3), st.integers(0, 30))


def batch_of(rows):
    return pa.record_batch(list(map(list, zip(*rows, strict=True))), ["0", "1"])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sets(ROWS, min_size=1, max_size=200).map(sorted), st.lists(ROWS, min_size=1, max_size=12).map(sorted))
def test_splitters_fall_where_bisection_puts_them(run, splitters):
    expected = [0, *(bisect_right(run, splitter) for splitter in splitters), len(run)]
    assert cuts_of(ROW_TYPE, batch_of(run), batch_of(splitters)).tolist() == expected
