"""Tests between nested fits of the same rows."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from mmstats.arrays import Floats
from mmstats.errors import OptionError
from mmstats.inference.nested import NestedTest
from mmstats.inference.outcomes import UNTESTED
from mmstats.records.multilevel import MultilevelRecord
from mmstats.results.base import Result
from mmstats.results.everyday.terms import CHOSEN, as_table, test_of, without_columns

# A column lies in the span of others if they leave less than this share of its size.
_ROUNDING = 1e-7


def anova(*fits: Any) -> pd.DataFrame:
    """Test each of some nested fits of the same rows against the one before it. The smallest comes first.

    With ``select=False`` these are R's likelihood-ratio tests or, if the family has a dispersion, its F
    tests. Otherwise they are the larger fit's own tests, as in its summary. With groups they are about the
    common effects; and of one formula, a fit with groups is tested against one without, or with
    ``vary="Intercept"``.

    Returns
    -------
    A row a fit, with its ``formula``, and the columns of `Result.anova`.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> small = mmstats.fit("bad ~ age", credit, select=False)
    >>> anova(small, small.update("~ . + housing")).test[2]
    'LR'
    """
    fits = tuple(fits[0]) if len(fits) == 1 and isinstance(fits[0], list | tuple) else fits
    if len(fits) < 2 or not all(isinstance(each, Result) for each in fits):
        raise OptionError(
            "anova takes two or more results of fit, the smallest first. For one fit's terms, call its "
            "anova()."
        )
    largest = fits[-1]._inferred("anova").wald.estimate
    tests = [NestedTest("")]
    for number, (small, large) in enumerate(pairwise(fits), 1):
        try:
            tests.append(_step(small, large, (largest.dispersion, largest.df)))
        except OptionError as error:
            raise OptionError(f"Fit {number} cannot be tested against fit {number + 1}: {error}") from None
    table = as_table(tests, pd.RangeIndex(1, len(fits) + 1))
    table.insert(0, "formula", [each.design.formula for each in fits])
    return table


def _step(small: Result, large: Result, scale: tuple[float, float]) -> NestedTest:
    source, before = large._inferred("anova"), small._inferred("anova")
    _require_same_rows(small, large)
    x, inner = (each._encode(None).x for each in (large, small))
    contrasts = _left_out(x, inner, large)
    added = without_columns(source)
    if lost := small.design.coded.keys() - large.design.coded.keys():
        raise OptionError(
            f"only the first has {small.design.coded[min(lost)].expression.name}. Put the smaller fit first."
        )
    added = {name: log_p for name, log_p in added.items() if name not in without_columns(before)}
    steps = [test for test in [_of_groups(small, large)] if test] + [
        NestedTest("whole term", log_p=log_p) for log_p in added.values()
    ]
    if len(contrasts):
        steps.append(test_of(source, contrasts, contrasts[:0], scale))
    if not steps:
        raise OptionError("they have the same columns, so there is nothing to test.")
    if len(steps) > 1 or steps[0].kind == CHOSEN:
        raise OptionError(
            "the groups, a factor of many levels, and a term whose bins or spikes the response chose "
            "must each be added whole, in a step of its own."
        )
    if source.is_plain and before.is_plain and large.design.family.needs_shape:
        # Each has its own shape, as in R.
        rise = max(2 * (large.record.models[0].measures.llf - small.record.models[0].measures.llf), 0)
        return NestedTest.of_ratio("LR", rise / steps[0].df, int(steps[0].df), np.inf, rise)
    return steps[0]


def _require_same_rows(small: Result, large: Result) -> None:
    if small.design.family != large.design.family:
        raise OptionError("their families or links differ. Compare them by cross_validate.")
    first, second = (each._sample("anova") for each in (small, large))
    mine, theirs = (each._encode(None) for each in (small, large))
    if len(mine.index) != len(theirs.index):
        raise OptionError(
            f"they use {len(mine.index):,} and {len(theirs.index):,} rows. Fit both to the rows that have "
            "every feature, as from data.dropna()."
        )
    pairs = {
        "responses": (mine.y, theirs.y),
        "offsets": (mine.offset, theirs.offset),
        "clusters": (first.clusters, second.clusters),
        **{
            f"weights ({name})": (getattr(mine, name), getattr(theirs, name))
            for name in ("trials", "freq_weights", "var_weights")
        },
    }
    for name, (one, other) in pairs.items():
        if (one is None) != (other is None) or (
            one is not None and not np.allclose(one, other, rtol=1e-12, atol=1e-12)
        ):
            raise OptionError(
                f"their {name} differ, so they are not fits of the same rows in the same order."
            )


def _left_out(x: Floats, inner: Floats, large: Result) -> Floats:
    """The contrasts of the larger fit's coefficients that the smaller holds at 0."""
    sizes, kept = large.record.columns.sizes, ~np.isin(np.arange(x.shape[1]), large.record.columns.aliased)
    x, inner = x[:, kept] / sizes[kept], inner / (np.linalg.norm(inner, axis=0) + 1e-300)
    mixing = np.linalg.lstsq(x, inner, 1e-14)[0]
    if (np.linalg.norm(inner - x @ mixing, axis=0) > _ROUNDING).any():
        why = "Put the smaller fit first, or compare them by cross_validate."
        if any(factor.has_bins for factor in large.design.factors.values()):
            why += " Bins are chosen afresh in each fit: fix their cuts, or use drop1()."
        raise OptionError(
            f"they are not nested, since the first has a column that the second's cannot make. {why}"
        )
    found = linalg.null_space((mixing / (np.linalg.norm(mixing, axis=0) + 1e-300)).T, _ROUNDING).T
    used = np.linalg.norm(found, axis=0) > _ROUNDING
    # Whole columns keep their own degrees of freedom and profiles.
    found = np.eye(len(used))[used] if used.sum() == len(found) else found * used
    return (found * sizes[kept]) @ np.eye(len(kept))[kept]


def _of_groups(small: Result, large: Result) -> NestedTest | None:
    """The test of what the larger fit lets differ between the groups, and the smaller does not."""
    first, second = small.record, large.record
    if not isinstance(first, MultilevelRecord):
        outcome = (second.overall or UNTESTED) if isinstance(second, MultilevelRecord) else None
    elif not isinstance(second, MultilevelRecord):
        raise OptionError("only the first has groups. Put the smaller fit first.")
    elif not np.array_equal(
        np.asarray(small._sample("anova").groups), np.asarray(large._sample("anova").groups)
    ):
        raise OptionError("their groups differ.")
    elif set(first.options.vary or ()) == set(second.options.vary or ()):
        outcome = None
    elif first.options.vary == ("Intercept",):
        outcome = second.roots[1].outcome
    else:
        raise OptionError(
            "vary= must be the same in both, or 'Intercept' in the first. See the larger fit's heterogeneity."
        )
    if outcome is None:
        return None
    if getattr(second, "search", ()):
        raise OptionError("a search chose the groups. See the tests in its summary, which allow for that.")
    ratio = outcome.statistic / (1 if outcome.df_resid == np.inf else max(outcome.df, 1))
    return NestedTest("groups", ratio, outcome.df, outcome.df_resid, outcome.log_p)
