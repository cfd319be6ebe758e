"""The order that a sort must give, in plain Python, and a way to run `sort_records` on a list."""

from functools import cmp_to_key

import numpy as np

from shardflow.block import Columns, Objects
from shardflow.distributed.peers import Peers
from shardflow.meter import Meter
from shardflow.sort import SortOptions, sort_records
from shardflow.sources.base import ReadOptions


def compare(left, right, descending):
    missing = [2 if value is None else 1 if value != value else 0 for value in (left, right)]
    if any(missing):
        return missing[0] - missing[1]
    if isinstance(left, tuple | list):
        for pair in zip(left, right, strict=False):
            if outcome := compare(*pair, descending):
                return outcome
        left, right = len(left), len(right)
    outcome = int(right < left) - int(left < right)
    return -outcome if descending else outcome


def order_of(*columns):
    """The stable order of rows by `(values, descending)` columns."""

    def compare_rows(i, j):
        return next(filter(None, (compare(values[i], values[j], descending) for values, descending in columns)), 0)

    return sorted(range(len(columns[0][0])), key=cmp_to_key(compare_rows))


def dealt(records, shares, layout="contiguous"):
    if layout == "interleaved":
        return [records[share::shares] for share in range(shares)]
    return [[records[i] for i in part] for part in np.array_split(np.arange(len(records)), shares)]


def blocks_of(data, rank=0, size=1, rows=97):
    """This rank's runs of a table or list, last first."""
    whole = Objects(data) if isinstance(data, list) else Columns(data)
    whole = whole.placed(np.arange(len(whole)) * 2**40)
    return [whole.slice(i, min(i + rows, len(whole))) for i in range(0, len(whole), rows)][rank::size][::-1]


def sort_blocks(blocks, peers=None, shares=None, identity=None, meter=None, **arguments):
    peers, options = peers or Peers.alone(), SortOptions(**arguments)
    with peers.guard():
        if stage := options.key_stage():
            blocks = (keyed for block in blocks for keyed in stage.apply(block))
        shares = shares or peers.size
        return sort_records(iter(blocks), options, peers, shares=shares, meter=meter or Meter(), identity=identity)


def blocks_in(result, share=0):
    source = result.source(share)
    return list(source.read(map(range, source.bounds[:-1], source.bounds[1:], strict=True), ReadOptions()))


def records_in(result, share=0):
    return [record for block in blocks_in(result, share) for record in block.records()]


def sort_alone(data, **arguments):
    return records_in(sort_blocks(blocks_of(data), **arguments))


def sort_on_this_rank(make_blocks, arguments):
    """For `run_ranks`: the records of this rank's shares, by share."""
    peers = Peers.connect()
    result = sort_blocks(make_blocks(peers.rank, peers.size), peers, **arguments)
    return {share: records_in(result, share) for share in result.shares}


def by_share(results):
    shares = {share: records for result in results for share, records in result.items()}
    assert all(share % len(results) == rank for rank, result in enumerate(results) for share in result)
    return [shares[share] for share in range(len(shares))]
