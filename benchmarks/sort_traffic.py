"""Bytes and messages that a rank sends in `global_sort`, at 2, 4 and 8 ranks: `python -m benchmarks.sort_traffic`.

Every rank brings the same number of 100-byte records. Shared memory is turned off, so that all traffic crosses the
channel as it would between hosts, and it is counted where it enters gloo.
"""

import argparse
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from unittest import mock

import numpy as np
import pyarrow as pa
import torch.distributed as dist
import torch.multiprocessing

from shardflow.block import Block, Columns
from shardflow.distributed import exchange
from shardflow.distributed.link import Link
from shardflow.distributed.peers import Peers
from shardflow.meter import Meter
from shardflow.sort import SortOptions, sort_records

RECORD_BYTES = 100
BLOCK_ROWS = 50_000


def blocks(rank: int, rows: int) -> Iterator[Block]:
    rng = np.random.default_rng(rank)
    for start in range(0, rows, BLOCK_ROWS):
        ids = rank * rows + np.arange(start, min(rows, start + BLOCK_ROWS))
        payload = pa.repeat(pa.scalar(bytes(RECORD_BYTES - 16), pa.binary(RECORD_BYTES - 16)), len(ids))
        yield Columns(pa.table({"key": rng.integers(0, 2**63, len(ids)), "id": ids, "payload": payload}), ids)


def count_traffic(sent: Counter[str]) -> None:
    all_to_all, transfer = Link.all_to_all, Link.transfer

    def counted_all_to_all(link: Link, rows: np.ndarray) -> np.ndarray:
        sent.update(collectives=1, messages=link.size - 1, bytes=rows[1:].nbytes)
        return all_to_all(link, rows)

    def counted_transfer(link: Link, outgoing: dict[int, np.ndarray], incoming: dict[int, np.ndarray]) -> None:
        sent.update(messages=len(outgoing), bytes=sum(map(len, outgoing.values())))
        transfer(link, outgoing, incoming)

    mock.patch.multiple(Link, all_to_all=counted_all_to_all, transfer=counted_transfer).start()
    mock.patch.object(exchange._Window, "create", lambda: None).start()


def measure(rank: int, ranks: int, rows: int, folder: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    peers, sent = Peers.connect(), Counter[str]()
    count_traffic(sent)
    for layout in ("contiguous", "interleaved"):
        sent.clear()
        options = SortOptions("key", layout=layout)
        sort_records(blocks(rank, rows), options, peers, shares=ranks, meter=Meter(), identity=None).close()
        nbytes, collectives, messages = peers.maximum(np.array([sent["bytes"], sent["collectives"], sent["messages"]]))
        if rank == 0:
            ratio = nbytes / (rows * RECORD_BYTES)
            print(f"| {ranks} | {layout} | {nbytes / 1e6:.0f} | {ratio:.2f} | {collectives} | {messages} |", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="records a rank")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    arguments = parser.parse_args()
    print(
        "| Ranks | Layout | MB sent | Of its records' size | Collectives | Messages |\n" + "|---" * 6 + "|", flush=True
    )
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(measure, (ranks, arguments.rows, folder), ranks, start_method="fork")


if __name__ == "__main__":
    main()
