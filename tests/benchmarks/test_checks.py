import numpy as np
import pyarrow as pa
import pytest

from benchmarks import checks, data
from benchmarks.rows import ROWS
from benchmarks.team import ROOT


def records(ids, keys, spoiled=None):
    payloads = [bytes([id]) * 83 + (b"!" if id == spoiled else b".") for id in ids]
    return checks.sorted_records(pa.record_batch({"key": keys, "id": ids, "payload": payloads}))


@pytest.mark.parametrize(
    ("theirs", "verdict"),
    [
        (records([1, 0, 2], [5, 5, 7]), None),
        (records([0, 1], [5, 5]), "2 records against 3"),
        (records([0, 2, 1], [5, 7, 5]), "another order"),
        (records([0, 0, 2], [5, 5, 7]), "other records"),
        (records([0, 1, 2], [5, 5, 7], spoiled=1), "other content"),
    ],
)
def test_outputs_may_differ_only_in_the_order_of_ties(theirs, verdict):
    assert checks.difference(records([0, 1, 2], [5, 5, 7]), theirs) == verdict


def test_padding_does_not_change_a_document_but_the_order_of_its_tokens_does():
    def content(tokens):
        return checks.padded_documents({"id": [0], "length": [2], "input_ids": np.array([tokens])})["content"]

    assert content([3, 4]) == content([3, 4, 0, 0]) != content([4, 3])


def test_every_entry_names_a_contender_that_exists():
    for row in ROWS.values():
        assert row.observer is None or hasattr(checks, row.observer)
        for entry in row.entries:
            module, function = entry.contender.split(".")
            assert f"\ndef {function}(" in (ROOT / f"benchmarks/contenders/{module}.py").read_text()
            assert 1 <= entry.shards <= data.SHARDS
