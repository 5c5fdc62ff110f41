"""One component of a mixture, as a model of its own."""

from dataclasses import astuple, replace
from functools import cached_property
from typing import NoReturn

import numpy as np

from mmstats.display.blocks import Paragraph
from mmstats.display.document import Summary
from mmstats.encoding import Sample
from mmstats.engine.moments import Totals
from mmstats.errors import UnavailableError
from mmstats.mixture.fit import Component
from mmstats.results.context import Context, Training
from mmstats.results.model import ModelResult
from mmstats.results.model_record import ModelRecord
from mmstats.results.summary_model import summarise_model


class ComponentResult(ModelResult):
    """A component: it predicts for rows known to belong to it, and its tests allow for uncertain membership.

    It has no rows of its own. ``nobs`` is its expected number, and ``llf`` and ``deviance`` weight each row
    by its responsibility.
    """

    @classmethod
    def of(cls, context: Context, component: Component) -> "ComponentResult":
        share = component.rows / context.totals.rows.sum()
        totals = Totals(*(values.sum(keepdims=True) * share for values in astuple(context.totals)))
        own = replace(context, totals=replace(totals, lines=np.round(totals.lines)))
        return cls(ModelRecord(own, component.model, component.estimate, unpruned=component.unpruned))

    @cached_property
    def unpruned(self) -> "ComponentResult":
        """The component in the maximum-likelihood fit of the mixture."""
        fit = self.record.unpruned
        return self if fit is None else ComponentResult(replace(self.record, fit=fit, unpruned=None))

    @property
    def warnings(self) -> list[str]:
        """Trouble belongs to the whole mixture: see its ``warnings``."""
        return []

    def _summary(self, alpha: float | None) -> Summary:
        tables = summarise_model(self.record, self.inference, None, np.nan, alpha).tables
        about = (
            f"About {self.nobs:,} rows belong to this component of {self.design.formula}. The standard "
            "errors allow for their uncertain membership, but take the number of components as given."
        )
        return Summary("Component of a mixture", [Paragraph(about), *tables])

    def _sample(self, what: str) -> Sample:
        _refuse(what)

    def _training(self, what: str) -> Training:
        _refuse(what)


def _refuse(what: str) -> NoReturn:
    raise UnavailableError(
        f"{what} needs a model's own rows, and a mixture's components share theirs. Pass new rows, or use "
        "the mixture's augment() and responsibilities."
    )
