"""The request to search for segments."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmstats.checks import column_names, require_whole
from mmstats.errors import OptionError


@dataclass(frozen=True)
class Search:
    """Pass as ``groups=`` to find the column whose segments need their own slopes, if any does.

    Parameters
    ----------
    candidates
        The columns to try. By default, all but the response, the weights and the like.
    min_rows, min_events, max_models
        Limits on the final models, as in `fit`, whose own come first.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> print(mmstats.fit("bad ~ duration_months + age", credit, groups=Search()).segmented_by)
    None
    """

    candidates: Sequence[str] | None = None
    min_rows: int = 100
    min_events: int = 20
    max_models: int | None = None

    def __post_init__(self) -> None:
        require_whole("min_rows", self.min_rows, 0)
        require_whole("min_events", self.min_events, 0)
        if self.max_models is not None:
            require_whole("max_models", self.max_models, 1)
        if self.candidates is not None:
            if not (names := column_names(self.candidates)):
                raise OptionError(
                    "Search needs at least one candidate. Leave candidates out to try every column."
                )
            object.__setattr__(self, "candidates", names)
