"""A limit on BLAS's threads that concurrent fits can share."""

import threading
from contextlib import ExitStack

from threadpoolctl import ThreadpoolController

from mmstats.caching import cached_property


class _SharedLimit:
    """The first to enter sets the limit, and the last to leave lifts it.

    The setting belongs to the process. If each fit restored what it found, one that began during another
    would restore the limit itself, for good.
    """

    def __init__(self) -> None:
        self._lock, self._holders, self._limit = threading.Lock(), 0, ExitStack()

    @cached_property
    def _pools(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._limit.enter_context(self._pools.limit(limits=1))
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._limit.close()


ONE_THREAD = _SharedLimit()
