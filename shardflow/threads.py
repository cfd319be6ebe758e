"""Threads for work that releases the GIL, run ahead of its consumer and handed back in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cache

_MAX_THREADS = 16
_limit = _MAX_THREADS


def thread_count() -> int:
    """This process's share of the host's cores."""
    cores = os.process_cpu_count() or 1
    return max(1, min(_limit, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


def limit_threads(count: int) -> None:
    """Cap `thread_count`, in a process that shares its cores with its siblings."""
    global _limit
    _limit = count
    cpu_pool.cache_clear()


def pool_size() -> int:
    cores = thread_count()
    return cores + (cores > 1)  # one more fills in for any that awaits the GIL


@cache
def cpu_pool() -> ThreadPoolExecutor:
    """The process's one pool for computing. A task in it must never wait for another."""
    return ThreadPoolExecutor(pool_size(), "shardflow-cpu")


os.register_at_fork(after_in_child=cpu_pool.cache_clear)


def map_ahead[Item, Result](
    work: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    weigh: Callable[[Item], int] = lambda _: 0,
    max_bytes: int = 0,
    max_tasks: int | None = None,
    pool: Executor | None = None,
) -> Iterator[Result]:
    """`map(work, items)`, with up to `max_tasks` items, weighing up to `max_bytes`, in progress or waiting.

    `items` is drawn on the caller's thread. Errors come in order, and closing the iterator cancels what has not begun.
    """
    pool = pool or cpu_pool()
    max_tasks = max_tasks or 2 * thread_count()
    pending: deque[tuple[Future[Result], int]] = deque()
    held = 0
    source = iter(items)
    try:
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception:
                while pending:
                    yield pending.popleft()[0].result()
                raise
            weight = weigh(item)
            pending.append((pool.submit(work, item), weight))
            held += weight
            del item
            while len(pending) > max_tasks or (held > max_bytes and len(pending) > 1):
                held -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        for future, _ in pending:
            future.cancel()
