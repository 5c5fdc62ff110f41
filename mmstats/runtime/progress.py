"""Progress bars that stay out of the way of quick work."""

from tqdm.std import TqdmDefaultWriteLock, tqdm

from mmstats.options import Control


class _Bar(tqdm):
    """tqdm's own bar leaves a thread running, and its lock fixes multiprocessing's start method."""

    monitor_interval = 0
    _lock = TqdmDefaultWriteLock.th_lock


def progress_bar(control: Control, description: str, total: int | None = None, unit: str = "step") -> tqdm:
    """A bar to use in a ``with`` block, so that Ctrl-C clears it."""
    automatic = control.progress is None
    return _Bar(
        desc=description,
        total=total,
        unit=f" {unit}",
        leave=False,
        miniters=1,
        delay=2 if automatic else 0,
        disable=None if automatic else not control.progress,
    )
