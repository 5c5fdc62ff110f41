"""Repeat a whole fit on some of its rows.

Splines, bins, centring, k-means, combination, selection and merging are all learned afresh. Only what says
nothing of the response is carried over: the family, what ``.`` stood for, the caller's functions, and each
factor's levels. So every repeat has the same columns, and a level that its rows lack has a coefficient of 0.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from mmstats.arrays import Ints
from mmstats.data.rows import ColumnType, FrameRows
from mmstats.design.design import Design
from mmstats.design.learning import learn_table
from mmstats.design.plan import Plan
from mmstats.design.sample import Sample
from mmstats.errors import OptionError, UnavailableError
from mmstats.fitting.stages import bins_of_sample, fit_rows, memory_rows
from mmstats.options import Options
from mmstats.records.training import needs_rows
from mmstats.results.base import Result
from mmstats.results.loading import AnyResult


@dataclass(frozen=True, eq=False)
class Procedure:
    """All that a fit did, ready to be done again. It is small enough to send to a worker.

    ``frame`` has the rows used and the columns read, with each array argument as one more column. Everywhere,
    ``rows`` are positions in it, and may repeat.

    >>> import numpy as np
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> procedure = Procedure.of(mmstats.fit("bad ~ center(age)", credit, groups="checking_status"))
    >>> half = procedure.changed(merge=False).fit(np.arange(500))
    >>> half.nobs, half.n_models
    (500, 4)
    """

    plan: Plan
    types: Mapping[str, ColumnType]
    frame: pd.DataFrame
    options: Options

    @classmethod
    def of(cls, result: Result, what: str = "Fitting again") -> "Procedure":
        """The procedure that gave a result. ``what`` names the caller, for the error if there are no rows."""
        sample = result._sample(what)
        if result.design.refitted:
            raise UnavailableError(
                f"{what} would not repeat the choices that a refit has frozen. Use the fit that it came from."
            )
        if sample.plan is None:
            raise needs_rows(what)
        if result.design.grouping is not None and result.record.scoring.is_single:
            raise OptionError(f"{what} takes the whole result, not one of its models.")
        return cls.learned(result.design, sample, result.options)

    @classmethod
    def learned(cls, design: Design, sample: Sample, options: Options) -> "Procedure":
        """The procedure of a design, which need not have been fitted."""
        plan = plan_of(design, sample)
        features = dict(plan.features)
        for code, factor in design.factors.items():
            if factor.levels is not None and not (factor.expression.steps or factor.binning):
                features[code] = replace(features[code], categorical=True, levels=factor.levels)
        names = design.columns_read
        columns = {name: sample.arrays.get(name, sample.frame.get(name)) for name in names}
        kept = slice(None) if len(sample.kept) == len(sample.frame) else sample.kept
        frame = pd.DataFrame({name: column.array[kept] for name, column in columns.items()}, copy=False)
        quiet = replace(options, control=replace(options.control, progress=False))
        return cls(replace(plan, features=features), design.types, frame, quiet)

    @property
    def grouped(self) -> bool:
        """Whether it has groups, known or to be found."""
        return bool(self.plan.group_columns or self.plan.finds_groups)

    def changed(self, **changes: Any) -> "Procedure":
        """The same with other values for fields of `Options`."""
        return replace(self, options=replace(self.options, **changes))

    def pooled(self) -> "Procedure":
        """The same formula and options for one model of all the rows."""
        plan = replace(
            self.plan,
            terms={"model": self.plan.terms["model"]},
            group_columns=(),
            group_names=(),
            kmeans=None,
            search=None,
            candidates=(),
            features={
                code: each for code, each in self.plan.features.items() if code not in self.plan.candidates
            },
        )
        return replace(self, plan=plan).changed(
            vary=None, intercepts="merged", min_rows=0, min_events=0, max_models=None
        )

    def fit(self, rows: Ints, freq_weights: Ints | None = None) -> AnyResult:
        """Fit these rows, without warning: the trouble is in the result's ``warnings``.

        ``freq_weights`` have a value for each of ``rows``, and replace the fit's own.
        """
        return self.fit_frame(self.frame.take(rows), freq_weights)

    def fit_frame(self, frame: pd.DataFrame, freq_weights: Ints | None = None) -> AnyResult:
        """The same for rows that have been taken from ``frame``, as once for several procedures."""
        roles, options = dict(self.plan.roles), self.options
        if freq_weights is not None:
            roles["freq_weights"] = "<freq_weights>"
            frame = frame.assign(**{roles["freq_weights"]: freq_weights})
        plan = replace(self.plan, roles=roles, random_state=options.random_state)
        design, sample = learn_table(plan, FrameRows(frame, self.types), partial(bins_of_sample, options))
        sample = replace(sample, plan=plan.with_functions({}))
        return fit_rows(design, memory_rows(design, sample, options.control), options, sample)

    def arguments(self, result: Result) -> dict[str, Any]:
        """What a repeat's ``predict`` needs, beside rows of ``frame``, to find the array arguments there."""
        roles, grouping = result.design.role_columns, result.design.grouping
        named: dict[str, Any] = {role: roles[role] for role in ("offset", "exposure") if role in roles}
        if grouping is not None and grouping.columns:
            named["groups"] = list(grouping.columns)
        return named


def plan_of(design: Design, sample: Sample) -> Plan:
    """The plan that a design was learned from, with its family settled and the caller's functions back in."""
    assert sample.plan is not None
    return replace(sample.plan.with_functions(design.functions), family=design.family)
