"""The options of `fit` that concern groups, and the sizes that they allow."""

from dataclasses import dataclass

from mmstats.errors import LimitError

# Each group has several matrices of columns × columns.
MAX_GROUP_CELLS = 50_000_000
# The thesis's methods test every pair.
MAX_PAIRWISE_GROUPS = 500


@dataclass(frozen=True)
class MultilevelPlan:
    """``vary`` has the formula's terms that may differ beside the intercept, or is None for all.
    ``shaped`` has its curves and bins, and ``monotone`` those of them that must keep an order. The groups won
    a search of so many candidates as ``searched``. ``straight`` has the user's columns whose effects might
    really be curves."""

    merge: str | None = "tree"
    shrink: bool = True
    vary: frozenset[int] | None = None
    own_intercepts: bool = False
    ordered: bool = False
    alpha: float = 0.05
    null: str = "robust"
    cov_type: str = "nonrobust"
    estimate_shape: bool = False
    seed: int = 0
    shaped: tuple[int, ...] = ()
    monotone: tuple[int, ...] = ()
    min_rows: int = 0
    min_events: int = 0
    max_models: int | None = None
    searched: int = 0
    straight: tuple[int, ...] = ()

    @property
    def slopes_first(self) -> bool:
        """Whether slope sets are found before models. Models that are fitted alone share nothing."""
        return self.merge == "tree" and self.shrink


def check_group_limits(n_groups: int, width: int, plan: MultilevelPlan) -> None:
    """Refuse so many groups and columns that the fit would exhaust the memory, or never end."""
    if n_groups * width**2 > MAX_GROUP_CELLS:
        raise LimitError(
            f"{n_groups:,} groups with {width:,} columns are too many: groups × columns² may be at most "
            f"{MAX_GROUP_CELLS:,}. Use fewer terms or coarser groups."
        )
    if plan.merge in ("pairwise", "clique") and n_groups > MAX_PAIRWISE_GROUPS:
        raise LimitError(
            f"merge={plan.merge!r} tests every pair, and takes at most {MAX_PAIRWISE_GROUPS} groups, not "
            f"{n_groups:,}. Use merge='tree'."
        )
