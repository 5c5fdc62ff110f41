"""The options of `fit`, checked before any work is done."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from mmstats.control import Control
from mmstats.errors import OptionError

_CHOICES: dict[str, tuple[Any, ...]] = {
    "select": ("laplace", "variational", "diagonal", False),
    "merge": ("tree", "pairwise", "clique", False),
    "null": ("robust", "chi2", "permutation"),
    "shrink": (True, False),
    "cov_type": (None, "nonrobust", "HC0", "cluster"),
}
_SYNONYMS = {"model": "nonrobust", "sandwich": "HC0", "robust": "HC0", "hc0": "HC0"}


@dataclass(frozen=True)
class Options:
    """What `fit` was asked to do, apart from the data and the formula. See `mmstats.fit` for each one."""

    select: str | bool = "laplace"
    combine: bool | float = True
    merge: str | bool = "tree"
    shrink: bool = True
    alpha: float = 0.05
    null: str = "robust"
    components: int | str | None = None
    gating: str | None = None
    concentration: float = 1.0
    cov_type: str | None = None
    keep: tuple[str, ...] = ()
    precision: Mapping[str, float] = field(default_factory=dict)
    min_log_bayes_factor: float = 0.0
    random_state: int = 0
    control: Control = field(default_factory=Control)

    @classmethod
    def read(cls, *, grouped: bool, clustered: bool, **given: Any) -> "Options":
        """Take the arguments of `fit` in any of their spellings, and check them against each other."""
        given = {
            name: _plain(value)
            for name, value in given.items()
            if value is not None or name in ("select", "merge")
        }
        for name, default in (("select", "laplace"), ("merge", "tree")):
            if given[name] is True or given[name] is None:
                given[name] = given[name] is True and default
        if clustered or "cov_type" in given:
            cov_type = str(given.get("cov_type", "cluster"))
            given["cov_type"] = _SYNONYMS.get(cov_type.lower(), cov_type)
        if isinstance(given.get("gating"), list | tuple):
            given["gating"] = "~ " + " + ".join(map(str, given["gating"]))
        try:
            keep = given.get("keep", ())
            given["keep"] = (keep,) if isinstance(keep, str) else tuple(map(str, keep))
            given["precision"] = {str(k): _plain(v) for k, v in dict(given.get("precision", {})).items()}
            if isinstance(given.get("control"), Mapping):
                given["control"] = Control(**given["control"])
        except (TypeError, ValueError) as error:
            raise OptionError(
                "keep takes term names, precision a dict from term to number, and control a Control "
                f"({error})."
            ) from None
        options = cls(**given)
        options._check_mixture(clustered)
        options._check_against(grouped and options.components is None, clustered)
        return options

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if getattr(value, "ndim", 0) or value not in choices:
                raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
        if not _between(self.alpha, 0, 1):
            raise OptionError(f"alpha must lie between 0 and 1, not {self.alpha!r}.")
        if not isinstance(self.combine, bool) and not _between(self.combine, 0, 1):
            raise OptionError(
                f"combine must be True, False or a correlation between 0 and 1, not {self.combine!r}."
            )
        if not _between(self.min_log_bayes_factor, -1e-300, float("inf")):
            raise OptionError(f"min_log_bayes_factor must be 0 or more, not {self.min_log_bayes_factor!r}.")
        for term, value in self.precision.items():
            if not _between(value, -1e-300, float("inf")):
                raise OptionError(f"The precision of {term!r} must be finite, and 0 or more, not {value!r}.")
        if not isinstance(self.random_state, Integral) or self.random_state < 0:
            raise OptionError(f"random_state must be a whole number, 0 or more, not {self.random_state!r}.")
        if not isinstance(self.control, Control):
            raise OptionError(f"control must be an mmstats.Control, not {type(self.control).__name__}.")

    def _check_mixture(self, clustered: bool) -> None:
        size = self.components
        if not _between(self.concentration, 1e-100, 1e6):
            raise OptionError(f"concentration must lie between 1e-100 and 1e6, not {self.concentration!r}.")
        if size is None:
            if self.gating is not None or self.concentration != 1:
                raise OptionError("gating and concentration describe a mixture. Pass components= too.")
            return
        if not ((type(size) is int and size >= 1) or (isinstance(size, str) and size == "auto")):
            raise OptionError(f"components must be a whole number, 1 or more, or 'auto', not {size!r}.")
        if clustered:
            raise OptionError(
                "A mixture cannot allow for clusters. Pass them as groups=, so that each has one component."
            )
        for name in ("null", "shrink", "cov_type"):
            if (value := getattr(self, name)) not in (getattr(Options, name), "nonrobust"):
                raise OptionError(f"{name}={value!r} does not apply to a mixture. Leave it out.")

    def _check_against(self, grouped: bool, clustered: bool) -> None:
        if self.cov_type == "cluster" and not clustered:
            raise OptionError(
                "cov_type='cluster' needs clusters=, the column that says which rows go together."
            )
        if clustered and self.cov_type != "cluster":
            raise OptionError(f"cov_type={self.cov_type!r} would ignore clusters=. Leave one of them out.")
        if clustered and grouped and self.null != "robust":
            raise OptionError(
                f"null={self.null!r} takes the rows for independent. With clusters=, use null='robust'."
            )
        if grouped and self.shrink and self.select == "diagonal":
            raise OptionError(
                "select='diagonal' fits each model by itself. With groups=, also pass shrink=False."
            )
        if not self.select and (self.precision or self.min_log_bayes_factor):
            raise OptionError(
                "precision and min_log_bayes_factor steer the selection, which select=False turns off."
            )

    def changed(self) -> dict[str, Any]:
        from dataclasses import asdict

        return asdict(self)

    @classmethod
    def restored(cls, saved: Any) -> "Options":
        return cls(**saved | {"keep": tuple(saved["keep"]), "control": Control(**saved["control"])})

    @property
    def asks_sandwich(self) -> bool:
        """Whether every model is to have a sandwich covariance, of rows or of clusters."""
        return self.cov_type in ("HC0", "cluster")

    def covariance(self, fixed_counts: bool) -> str:
        """The unpruned fit's covariance. ``fixed_counts``: the family fixes the variance of counts."""
        return self.cov_type or ("overdispersed" if fixed_counts and self.select else "nonrobust")

    @property
    def threshold(self) -> float | bool | None:
        """The correlation above which features are combined, True to leave it to the fit, or None."""
        if not self.select or self.combine is False:
            return None
        return True if self.combine is True else float(self.combine)


def _plain(value: Any) -> Any:
    """Python's own number for any other, since that is what a saved model gives back."""
    if isinstance(value, np.generic):
        return value.item()
    return float(value) if isinstance(value, Real) and not isinstance(value, int) else value


def _between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, Real) and low < float(value) < high
