"""Progress bars that stay out of the way of quick work."""

from tqdm import tqdm

from mmstats.control import Control


def progress_bar(control: Control, description: str, total: int | None = None, unit: str = "step") -> tqdm:
    """A bar to use in a ``with`` block, so that Ctrl-C clears it."""
    automatic = control.progress is None
    return tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        leave=False,
        delay=2 if automatic else 0,
        disable=None if automatic else not control.progress,
    )
