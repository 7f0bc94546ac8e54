"""An ordered parallel map that computes results ahead of their consumer, on background threads."""

import collections
import itertools
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

PREFETCH_DEPTH = 2
# Reads from a bucket are bound by latency, not by throughput, so many run concurrently.
MAX_CONCURRENT_REQUESTS = 64
# One interpreter cannot keep more threads than this busy.
MAX_AUTOMATIC_THREADS = 16


def get_thread_count(workers: int) -> int:
    """Returns `workers`, or if it is 0, the number of cores up to `MAX_AUTOMATIC_THREADS`."""
    if workers:
        return workers
    if hasattr(os, "sched_getaffinity"):
        core_count = len(os.sched_getaffinity(0))
    else:
        core_count = os.cpu_count() or 1
    return min(MAX_AUTOMATIC_THREADS, core_count)


def prefetch[T](
    compute: Callable[[int], T], keys: Iterable[int], workers: int = 1
) -> Generator[T, None, None]:
    """Yields `compute(key)` for each of `keys`, in order.

    Closing the generator cancels the calls that have not started.

    Args:
        compute: The function to call on a background thread.
        keys: Its arguments, which are consumed lazily.
        workers: The number of threads, or 0 for one per core.
    """
    thread_count = get_thread_count(workers)
    pool = ThreadPoolExecutor(thread_count, "prefetch")
    futures = (pool.submit(compute, key) for key in keys)
    try:
        pending = collections.deque(itertools.islice(futures, thread_count + PREFETCH_DEPTH - 1))
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
