"""One model, own intercepts or own slopes: which of them pays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mmstats.validation.methods import TITLES

_NAMES = {
    "null": "an intercept alone",
    "model": "the model",
    "intercepts": "one model with own intercepts",
    "multimodel": "the adequate multimodel",
}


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
    advice
        "one model", "own intercepts" or "own slopes"; None if the validation could not ask the question.
    reason
        "pays" for own slopes. Otherwise "intercepts" if those alone pay, or "one model", "worse", "within
        noise", "too small", "missed curve", "unseen groups" or "no segments".
    gain, conf_low, conf_high
        The share of the baseline's held-out deviance that the fit saves, with its interval.
    sentences
        The conclusion first, then its grounds.
    """

    advice: str | None
    reason: str
    gain: float
    conf_low: float
    conf_high: float
    sentences: tuple[str, ...]

    @property
    def segment(self) -> bool | None:
        """Whether the advice is "own slopes"; None if there is no advice."""
        return None if self.advice is None else self.advice == "own slopes"

    def __bool__(self) -> bool:
        return bool(self.segment)

    def __repr__(self) -> str:
        return " ".join(self.sentences)


@dataclass(frozen=True)
class Ladder:
    """``gain`` compares one of the ``methods`` with another. ``least`` is the smallest gain that matters, and
    ``loss`` names what was gained. ``missed_curve`` is the fit's advice, if a curve explains its groups."""

    gain: Callable[[str, str], Gain]
    methods: Sequence[str]
    least: float
    alpha: float
    loss: str
    missed_curve: str = ""

    def judge(self, n_models: int, n_slope_sets: int, all_unseen: bool) -> Verdict:
        """The counts are those of the fit of all the rows."""
        baseline, own = self.methods[0], self.methods[-1]
        gain, evidence = self.gain(own, baseline), self._grounds(own, baseline)
        if own == "model":
            opening = f"The features {'improve' if gain.low > 0 else 'are not shown to improve'} prediction."
            return Verdict(None, "no segments", *gain, (opening, evidence))
        if all_unseen:
            sentences = (
                "This shows how the model carries over to new groups, not whether segmenting pays.",
                "No fit had seen the groups that it was scored on, so each used its common coefficients.",
                evidence,
            )
            return Verdict(None, "unseen groups", *gain, sentences)
        # A mixture has no step between: its components bring their intercepts with them.
        below = "intercepts" if "intercepts" in self.methods else baseline
        first = self.gain(below, baseline) if below != baseline else gain
        said = [self._grounds(below, baseline)] * (below != baseline) + [self._grounds(own, below)]
        pooling = "partial" in self.methods and self.gain("partial", below).pays(self.least)
        if self.missed_curve:
            advice, reason, opening = None, "missed curve", self.missed_curve
            said.insert(
                0, "Validate again with that formula: until then, segments gain what the curve would."
            )
        elif n_slope_sets > 1 and self.gain(own, below).pays(self.least):
            advice, reason = "own slopes", "pays"
            opening = "Segmenting pays: own slopes gain more than noise, and enough to matter."
            if pooling and (lead := self.gain("partial", own)).pays(self.least):
                said.append(
                    f"Partial pooling (merge=False) gains {_percent(lead.estimate)} more, so prefer it if "
                    "prediction matters more than having few models."
                )
        elif pooling:
            advice, reason = "own slopes", "pays"
            opening = (
                "Own slopes pay if each group has its own, partially pooled: use merge=False, without vary."
            )
            said.append(self._grounds("partial", below))
        elif first.pays(self.least) and (below != baseline or n_models > 1):
            advice, reason = "own intercepts", "intercepts"
            opening = "Use one model with an intercept for each group: own slopes are not shown to pay."
            if below == baseline:
                opening = (
                    "Do not segment: the components differ in their intercepts or dispersions, not in slopes."
                )
            else:
                said.append("For that one model, fit with vary='Intercept' and intercepts='own'.")
        else:
            advice, (reason, opening) = "one model", self._why_not(gain, n_models)
        return Verdict(advice, reason, *gain, (opening, *said))

    def _why_not(self, gain: Gain, n_models: int) -> tuple[str, str]:
        if n_models == 1:
            return (
                "one model",
                "Do not segment: the data do not tell the segments apart, and one model serves all.",
            )
        if gain.high < 0:
            return "worse", "Do not segment: it predicts worse than one pooled model."
        if gain.low > 0:
            return (
                "too small",
                "Do not segment: the gain is real, but no step surely gains the "
                f"{100 * self.least:g}% that would matter.",
            )
        more = " More data might yet show one that matters." * (gain.high >= self.least)
        return "within noise", f"Do not segment: any gain is within noise.{more}"

    def _grounds(self, method: str, against: str) -> str:
        gain = self.gain(method, against)
        size = f"{_percent(abs(gain.estimate))} {'lower' if gain.estimate >= 0 else 'higher'} than"
        size = "the same as" if round(gain.estimate, 4) == 0 else size
        interval = (
            f"{100 * (1 - self.alpha):g}% interval for the gain: {_percent(gain.low)} to "
            f"{_percent(gain.high)}"
        )
        interval = "there are too few rows for an interval" if math.isnan(gain.low) else interval
        subject, rival = (_NAMES.get(name, TITLES[name]) for name in (method, against))
        return f"On held-out rows, {subject} has {self.loss} {size} that of {rival} ({interval})."


def _percent(share: float) -> str:
    return f"{share:z.2%}" if abs(share) < 0.1 else f"{share:.1%}"
