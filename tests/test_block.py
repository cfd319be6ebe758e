import numpy as np
import pyarrow as pa
import pytest

from shardflow.block import Columns


@pytest.mark.parametrize("rows", [50, 30_000], ids=["on this thread", "in the pool"])
@pytest.mark.parametrize("placed", [False, True])
def test_permuted_columns_keep_each_record_whole_and_with_its_position(rows, placed):
    table = pa.table({"id": np.arange(rows), "text": [None if n % 7 == 0 else str(n) for n in range(rows)]})
    order = np.random.default_rng(0).permutation(rows)
    parts = list(Columns(table, np.arange(rows) + 100 if placed else None).permuted(order, rows // 3))
    assert [len(part) for part in parts[:3]] == [rows // 3] * 3
    assert pa.concat_tables(part.table for part in parts) == table.take(order)
    assert not placed or np.array_equal(np.concatenate([part.positions for part in parts]), order + 100)


def test_a_block_that_is_dropped_gives_up_its_memory_before_its_permutation_is_drained():
    rows, before = 200_000, pa.total_allocated_bytes()
    block = Columns(pa.table({str(n): pa.repeat(n, rows) for n in range(16)}))
    nbytes = block.table.nbytes
    parts = block.permuted(np.arange(rows)[::-1].copy(), rows // 4)
    del block
    assert len(next(parts)) == rows // 4
    assert pa.total_allocated_bytes() - before < 1.5 * nbytes
