"""Prepares batches on a second thread while the student trains."""

import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Self

import torch

# Enough batches to keep the student busy during a generator restart.
_PREFETCH_DEPTH = 10


class BatchPrefetcher[Batch]:
    """Prepares each step's batch in step order; on the calling thread unless `enabled`."""

    def __init__(
        self, prepare_batch: Callable[[int], Batch], max_steps: int | None, *, enabled: bool
    ) -> None:
        self._prepare_batch, self._enabled = prepare_batch, enabled
        self._steps = itertools.islice(itertools.count(), max_steps)
        # One batch at first, so that the first report does not wait for a full queue.
        self._depth = 1
        self._pending: deque[Future[Batch]] = deque()
        self._thread_count = torch.get_num_threads()
        self._executor = ThreadPoolExecutor(1, initializer=self._halve_thread_count)

    def __enter__(self) -> Self:
        if self._enabled:
            self._halve_thread_count()
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)
        torch.set_num_threads(self._thread_count)

    def get_batch(self) -> Batch:
        if not self._enabled:
            return self._prepare_batch(next(self._steps))
        for step in itertools.islice(self._steps, self._depth - len(self._pending)):
            self._pending.append(self._executor.submit(self._prepare_batch, step))
        self._depth = _PREFETCH_DEPTH
        return self._pending.popleft().result()

    def wait_until_idle(self, *, cancel_pending: bool) -> None:
        """Called before the budget's timer stops, so that all work counts toward the budget."""
        # In reverse, so that no batch starts after an earlier one was canceled.
        wait([item for item in reversed(self._pending) if not (cancel_pending and item.cancel())])

    def _halve_thread_count(self) -> None:
        torch.set_num_threads(max(1, self._thread_count // 2))
