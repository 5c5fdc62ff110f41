"""Whether segmenting pays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mmstats.validation.methods import TITLES


class Gain(NamedTuple):
    """The share of the baseline's held-out deviance that a method saves, with its interval."""

    estimate: float
    low: float
    high: float

    def pays(self, least: float) -> bool:
        """Whether it is both beyond noise and large enough to matter."""
        return self.low > 0 and self.estimate >= least


@dataclass(frozen=True, repr=False)
class Verdict:
    """The advice. It prints as its sentences, and is true if the advice is to segment.

    Attributes
    ----------
    segment
        True or False; None if the validation could not ask the question.
    reason
        "pays", "one model", "worse", "within noise", "too small", "unseen groups" or "no segments".
    gain, conf_low, conf_high
        The share of the baseline's held-out deviance that the fit saves, with its interval.
    sentences
        The conclusion first, then its grounds.
    """

    segment: bool | None
    reason: str
    gain: float
    conf_low: float
    conf_high: float
    sentences: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.segment)

    def __repr__(self) -> str:
        return " ".join(self.sentences)


def judge(
    gains: Mapping[str, Gain], n_models: int, all_unseen: bool, least: float, alpha: float, loss: str
) -> Verdict:
    """Turn the methods' ``gains`` over the baseline into advice.

    ``n_models`` is the whole fit's, ``least`` is the smallest gain that matters, and ``loss`` names
    what was gained.
    """

    def grounds(method: str, baseline: str) -> str:
        gain = gains[method]
        size = f"{_percent(abs(gain.estimate))} {'lower' if gain.estimate >= 0 else 'higher'} than"
        size = "the same as" if round(gain.estimate, 4) == 0 else size
        interval = (
            f"{100 * (1 - alpha):g}% interval for the gain: {_percent(gain.low)} to {_percent(gain.high)}"
        )
        interval = "there are too few rows for an interval" if math.isnan(gain.low) else interval
        return f"On held-out rows, {_subject(method)} has {loss} {size} that of {baseline} ({interval})."

    if "model" in gains:
        gain = gains["model"]
        opening = (
            "The features " + ("improve" if gain.low > 0 else "are not shown to improve") + " prediction."
        )
        return Verdict(None, "no segments", *gain, (opening, grounds("model", "an intercept alone")))
    gain, evidence = gains["multimodel"], grounds("multimodel", TITLES["pooled"])
    if all_unseen:
        sentences = (
            "This shows how the model carries over to new groups, not whether segmenting pays.",
            "No fit had seen the groups that it was scored on, so each used its common coefficients.",
            evidence,
        )
        return Verdict(None, "unseen groups", *gain, sentences)
    reason, opening = _reason(gain, n_models, least)
    said = [opening, evidence]
    if "partial" in gains and gains["partial"].pays(least):
        better = gains["partial"].estimate - gain.estimate >= least
        if better or (reason != "pays" and gains["partial"] != gain):
            said.append(
                f"Partial pooling (merge=False) gains {_percent(gains['partial'].estimate)}, so prefer it if "
                "prediction matters more than having few models."
            )
    return Verdict(reason == "pays", reason, *gain, tuple(said))


def _reason(gain: Gain, n_models: int, least: float) -> tuple[str, str]:
    if n_models == 1:
        return (
            "one model",
            "Do not segment: the data do not tell the segments apart, and one model serves all.",
        )
    if gain.pays(least):
        return "pays", "Segmenting pays: the gain is beyond noise, and large enough to matter."
    if gain.high < 0:
        return "worse", "Do not segment: it predicts worse than one pooled model."
    if gain.low > 0:
        return (
            "too small",
            f"Do not segment: the gain is real, but below the {100 * least:g}% that would matter.",
        )
    more = " More data might yet show one that matters." * (gain.high >= least)
    return "within noise", f"Do not segment: any gain is within noise.{more}"


def _subject(method: str) -> str:
    return "the model" if method == "model" else f"the {TITLES[method]}"


def _percent(share: float) -> str:
    return f"{share:z.2%}" if abs(share) < 0.1 else f"{share:.1%}"
