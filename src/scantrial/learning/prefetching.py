"""Reading and measuring the next batches while the network works on this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from scantrial.acquisition.measuring import Slices
from scantrial.learning.device import best_device, mixed_precision

Item = TypeVar("Item")
Made = TypeVar("Made")
_PAGE = 512  # complex samples


def prefetched(make: Callable[[Item], Made], items: Iterable[Item]) -> Generator[Made, None, None]:
    """`make` of each item, in order, a few ahead. Only those few are ever in memory."""
    depth = 1 if best_device().type == "cpu" else 3
    coming: deque[Future[Made]] = deque()

    def made(item: Item) -> Made:
        with mixed_precision():  # which each thread has to itself
            return make(item)

    pool = ThreadPoolExecutor(depth)
    try:
        for item in items:
            coming.append(pool.submit(made, item))
            if len(coming) > depth:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def touch(slices: Slices) -> None:
    """Have the system fetch these slices from disk, for lines that are not yet chosen."""
    for scan, index in slices:
        np.moveaxis(scan.kspace[index], -1, 2)[..., ::_PAGE].sum()
