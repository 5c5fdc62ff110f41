"""Response distributions and links, as plain values that can be saved and sent to workers."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special
from statsmodels.genmod import families as sm_families
from statsmodels.genmod.families import links as sm_links

from mmstats.errors import OptionError
from mmstats.glm.arrays import Floats

# Each family's statsmodels class, then the links that it may have, the default first.
_FAMILIES: dict[str, tuple[type, tuple[str, ...]]] = {
    "binomial": (sm_families.Binomial, ("logit", "probit", "cloglog", "loglog", "cauchy", "log", "identity")),
    "gaussian": (sm_families.Gaussian, ("identity", "log", "inverse")),
    "poisson": (sm_families.Poisson, ("log", "identity", "sqrt")),
    "gamma": (sm_families.Gamma, ("log", "inverse", "identity")),
    "negative_binomial": (sm_families.NegativeBinomial, ("log", "identity", "sqrt")),
    "tweedie": (sm_families.Tweedie, ("log", "identity", "sqrt")),
    "inverse_gaussian": (sm_families.InverseGaussian, ("log", "inverse_squared", "inverse", "identity")),
}
_LINKS: dict[str, type] = {
    "logit": sm_links.Logit,
    "probit": sm_links.Probit,
    "cloglog": sm_links.CLogLog,
    "loglog": sm_links.LogLog,
    "cauchy": sm_links.Cauchy,
    "log": sm_links.Log,
    "identity": sm_links.Identity,
    "sqrt": sm_links.Sqrt,
    "inverse": sm_links.InversePower,
    "inverse_squared": sm_links.InverseSquared,
}
_SPELLINGS: dict[str, tuple[str, str | None]] = {
    **{name.replace("_", ""): (name, None) for name in _FAMILIES},
    "normal": ("gaussian", None),
    "bernoulli": ("binomial", None),
    "logistic": ("binomial", None),
    "logit": ("binomial", None),
    "probit": ("binomial", "probit"),
    "cloglog": ("binomial", "cloglog"),
    "negbin": ("negative_binomial", None),
    "nb": ("negative_binomial", None),
}
# exp() of this, squared, is still finite.
ETA_LIMIT = 300.0


@dataclass(frozen=True)
class Family:
    """A distribution and a link.

    ``shape`` is the Tweedie power or the negative binomial's alpha (variance μ + αμ²). A negative binomial
    whose shape is None has it estimated.
    """

    name: str
    link: str
    shape: float | None = None

    def __post_init__(self) -> None:
        if self.name not in _FAMILIES:
            raise OptionError(f"There is no family {self.name!r}. Choose from {', '.join(_FAMILIES)}.")
        links = _FAMILIES[self.name][1]
        if self.link not in links:
            raise OptionError(
                f"The {self.name} family cannot have the {self.link} link. Choose from {', '.join(links)}."
            )
        if self.name == "tweedie" and not (self.shape is not None and 1 <= self.shape <= 2):
            raise OptionError(f"The Tweedie power must lie between 1 and 2, not {self.shape}.")
        if self.name == "negative_binomial" and self.shape is not None and not self.shape > 0:
            raise OptionError(f"The negative binomial's alpha must be positive, not {self.shape}.")

    @classmethod
    def resolve(cls, spec: Any) -> "Family":
        """Read a name such as "poisson" or "binomial(probit)", or a statsmodels family."""
        if isinstance(spec, Family):
            return spec
        if isinstance(spec, type) and issubclass(spec, sm_families.Family):
            spec = spec.__name__
        if isinstance(spec, str):
            return cls._from_name(spec)
        for name, (kind, _) in _FAMILIES.items():
            if isinstance(spec, kind):
                shape = getattr(spec, "var_power" if name == "tweedie" else "alpha", None)
                return cls(name, link_name(spec.link), None if shape is None else float(shape))  # type: ignore[attr-defined]
        raise OptionError(f"family must be a name or a statsmodels family, not {type(spec).__name__}.")

    @classmethod
    def _from_name(cls, text: str) -> "Family":
        parts = re.fullmatch(r"([^(]*)(?:\((?:\s*link\s*=)?['\"\s]*(\w*)['\"\s]*\))?\s*", text.lower())
        spelling = re.sub(r"[\s._-]", "", parts[1]) if parts else text
        name, link = _SPELLINGS.get(spelling, (text, None))
        link = (parts and parts[2]) or link or (_FAMILIES[name][1][0] if name in _FAMILIES else "")
        return cls(name, link, 1.5 if name == "tweedie" else None)

    @property
    def has_dispersion(self) -> bool:
        """Whether the variance has a free scale, which the fit estimates."""
        return self.name not in ("binomial", "poisson", "negative_binomial")

    @property
    def is_fixed_count(self) -> bool:
        """Whether this is a law of counts that leaves nothing about their variance to be estimated."""
        return self.name == "poisson" or (self.name == "negative_binomial" and self.shape is not None)

    @property
    def is_linear(self) -> bool:
        """Whether this is the linear model."""
        return (self.name, self.link) == ("gaussian", "identity")

    @property
    def is_restricted(self) -> bool:
        """Whether some linear predictors give no valid mean."""
        if self.name == "binomial":
            return self.link in ("log", "identity")
        return self.name != "gaussian" and self.link != "log"

    def to_statsmodels(self) -> Any:
        """A new statsmodels family. Never share one: a binomial remembers the trials of its last model."""
        shape: dict[str, Any] = {
            "tweedie": {"var_power": self.shape},
            "negative_binomial": {"alpha": self.shape or 1.0},
        }
        with warnings.catch_warnings(action="ignore"):
            return _FAMILIES[self.name][0](_LINKS[self.link](), check_link=False, **shape.get(self.name, {}))

    def mean(self, eta: Floats) -> Floats:
        """The inverse link, without overflow."""
        if self.link == "identity":
            return eta
        if self.link == "logit":
            return special.expit(eta)
        if self.link == "log":
            return np.exp(np.minimum(eta, ETA_LIMIT))
        if self.link == "cloglog":
            return -np.expm1(-np.exp(np.minimum(eta, ETA_LIMIT)))
        with np.errstate(all="ignore"):
            return self.statsmodels_link().inverse(eta)

    def variance(self, mean: Floats) -> Floats:
        """The variance of one trial, at unit dispersion."""
        if self.name == "binomial":
            return mean * (1 - mean)
        if self.name == "negative_binomial":
            return mean + (self.shape or 1.0) * mean**2
        return mean**self.power

    @property
    def power(self) -> float:
        """The exponent of the mean in the variance, for the families that have one."""
        powers = {"gaussian": 0.0, "poisson": 1.0, "gamma": 2.0, "inverse_gaussian": 3.0}
        return powers.get(self.name, self.shape or np.nan)

    def statsmodels_link(self) -> Any:
        """A new statsmodels link."""
        return _LINKS[self.link]()


def link_name(link: Any) -> str:
    """Our name for a statsmodels link. Its classes inherit from each other, so take the nearest ancestor."""
    names = {kind: name for name, kind in _LINKS.items()}
    nearest = next((kind for kind in type(link).__mro__ if kind.__name__[0].isupper()), type(link))
    return names.get(nearest, nearest.__name__)
