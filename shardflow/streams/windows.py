"""The windows of a shuffled scan, each read and permuted while the one before it is delivered."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import takewhile
from threading import Event
from typing import NamedTuple

from shardflow import seeds
from shardflow.block import Block, concat
from shardflow.meter import Meter
from shardflow.streams.piece import Pieces
from shardflow.streams.stream import window_pieces
from shardflow.threads import cpu_pool

_PIECE_BYTES = 32 << 20  # a batch that the trainer holds keeps no more than this in memory


class Window(NamedTuple):
    """`blocks` hold `size` records or, unless it is `exact`, fewer."""

    blocks: Generator[Block]
    seed: int
    size: int
    exact: bool


def mixed(windows: Iterator[Window], number: int, room: int, meter: Meter) -> Pieces:
    """The windows, of which the first has this `number`. The next is begun once no more than `room` records are left
    of the present one: a mix of many sources holds a window for each."""
    stopped = Event()
    thread = ThreadPoolExecutor(1, "shardflow-window")  # loading waits on the shared pool, so it cannot run in it
    loading = (thread.submit(_load, window, stopped, meter) for window in windows)
    try:
        coming = None
        while present := coming or next(loading, None):
            blocks, coming = present.result(), None
            left = sum(map(len, blocks))
            for piece in window_pieces(blocks, number, number + 1):
                left -= len(piece.block)
                if left <= room:
                    coming = coming or next(loading, None)
                yield piece
                del piece
            number += 1
    finally:
        stopped.set()
        thread.shutdown(wait=False, cancel_futures=True)


def _load(window: Window, stopped: Event, meter: Meter) -> deque[Block]:
    order = cpu_pool().submit(seeds.permutation, window.seed, window.size) if window.exact else None
    with closing(window.blocks):
        block = concat(list(takewhile(lambda _: not stopped.is_set(), window.blocks)))
    if stopped.is_set() or not len(block):
        return deque()
    with meter.timed("shuffle"):
        places = order.result() if order else seeds.permutation(window.seed, len(block))
        parts = block.permuted(places, block.rows_in(_PIECE_BYTES))
        del block
        return deque(parts)
