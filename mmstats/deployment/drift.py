"""How far new rows differ from a fit's own, and whether chance explains it. Both samples' errors count.

Trouble in new rows, in sentences. An alarm needs a change that is both beyond chance and large enough to
matter.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from mmstats.display.numbers import format_number, list_names
from mmstats.scoring.snapshot import SCORE, Performance, Snapshot, Spread

# A band is joined to its neighbours until the smaller sample expects this many rows in it.
_FEWEST_EXPECTED = 5.0
_MOST_BANDS = 25
# A fit flatters its own rows by about its degrees of freedom over its χ². Choosing bins and segments costs
# some more.
_OPTIMISM = 3.0
LEVELS, RANKINGS = ("observed_expected", "mean_error"), ("gini", "r2")


class Shift(NamedTuple):
    """The population stability index, what chance exceeds one time in twenty, and the p-value."""

    psi: float
    chance: float
    pvalue: float


def stability_table(old: Snapshot, new: Snapshot) -> pd.DataFrame:
    """A row for the score and for each feature."""
    known, rows = {each.name: each for each in old.spreads}, {}
    # New rows may lack the clusters that make the fit's own count for fewer.
    size = (
        min(new.effective, new.scored * old.effective / old.scored)
        if new.effective == new.scored
        else new.effective
    )
    for now in new.spreads:
        then = known[now.name]
        rows[now.name] = (
            *_shift(then, now, old.effective, size),
            *(
                then.missing / old.total,
                now.missing / new.total,
                _more(then.missing, now.missing, old, new, size),
            ),
            *(now.new / new.total, _more(then.new + then.single, now.new, old, new, size)),
        )
    names = [
        *Shift._fields,
        "missing_development",
        "missing",
        "missing_pvalue",
        "new_levels",
        "new_levels_pvalue",
    ]
    return pd.DataFrame(rows.values(), pd.Index(list(rows), name="feature"), names)


def _shift(then: Spread, now: Spread, old_size: float, new_size: float) -> Shift:
    if not (then.counts.sum() > 0 and now.counts.sum() > 0 and len(then.counts) == len(now.counts)):
        return Shift(np.nan, np.nan, np.nan)
    shares = np.array([each.counts / each.counts.sum() for each in (then, now)])
    sizes = np.array([old_size, new_size]) * [
        min(1, each.counts.sum() / (each.counts.sum() + each.missing + each.new)) for each in (then, now)
    ]
    # Levels have no order but their own, and are lumped by that: sorting by the fit's counts would sort by
    # its noise.
    pooled, bands, band, held = sizes @ shares / sizes.sum(), np.zeros(shares.shape[1], np.intp), 0, 0.0
    least = max(_FEWEST_EXPECTED / sizes.min(), 1 / _MOST_BANDS * (len(pooled) > _MOST_BANDS))
    for at, share in enumerate(pooled.tolist()):
        bands[at], held = band, held + share
        band, held = (band + 1, 0.0) if held >= least else (band, held)
    shares = np.array([np.bincount(np.minimum(bands, max(band - 1, 0)), each) for each in shares])
    if (df := shares.shape[1] - 1) == 0:
        return Shift(np.nan, np.nan, np.nan)
    size = 1 / (1 / sizes).sum()
    statistic = size * ((shares[0] - shares[1]) ** 2 / (sizes @ shares / sizes.sum())).sum()
    # Half a row keeps an empty band finite.
    first, second = np.where(shares > 0, shares, 0.5 / sizes[:, None])
    return Shift(
        float((first - second) @ np.log(first / second)),
        float(special.chdtri(df, 0.05) / size),
        float(special.chdtrc(df, statistic)),
    )


def _more(then: float, now: float, old: Snapshot, new: Snapshot, size: float) -> float:
    """The exact p-value of so many rows of a kind, if they are no commoner than at the fit."""
    first, second = old.total * min(old.effective / old.scored, 1), new.total * min(size / new.scored, 1)
    then, now = np.ceil(then * first / old.total), np.floor(now * second / new.total)
    return float(stats.binom.sf(now - 1, now + then, second / (first + second)))


def performance_table(old: Performance, new: Performance, edf: float, alpha: float) -> pd.DataFrame:
    """A row for each set and measure. ``pvalue`` is that of a change in the level, or of a fall in
    discrimination from what was ``expected`` of new rows."""
    tables = []
    for then, now in zip(old.figures, new.figures, strict=True):
        size = (
            (old.weight / new.weight)
            if now.name != "observed_expected"
            else old.expected / np.where(new.expected > 0, new.expected, np.nan)
        )
        df, expected, pvalue = np.maximum(new.units - 1, 1), then.values, np.full(len(size), np.nan)
        with np.errstate(all="ignore"):
            # Rows that happen to lack events or large claims understate their own error, so each sample sets
            # a floor for the other.
            floored = np.fmax(now.errors, then.errors * np.sqrt(size))
            before = np.fmax(then.errors, now.errors / np.sqrt(size))
            spread = np.hypot(floored, np.nan_to_num(before))
            if now.name in LEVELS:
                pvalue = 2 * stats.t.sf(np.abs(now.values - expected) / spread, df)
            elif now.name in RANKINGS:
                optimism = _OPTIMISM * edf * before**2 / then.values
                expected = np.maximum(then.values - optimism, 0) * (then.values > 0)
                pvalue = stats.t.sf((expected - now.values) / spread, df)
        error = floored if now.name in LEVELS else now.errors
        reach = stats.t.isf(alpha / 2, df) * error
        columns = {
            "development": then.values,
            "estimate": now.values,
            "conf_low": now.values - reach,
            "conf_high": now.values + reach,
            "pvalue": pvalue,
            "expected": expected,
        }
        tables.append(pd.DataFrame({"set": np.arange(len(error)), "measure": now.name, **columns}))
    table = pd.concat(tables, ignore_index=True)
    table["conf_low"] = table["conf_low"].mask(
        table["measure"] == "observed_expected", table["conf_low"].clip(lower=0)
    )
    return table


# The chance of a false alarm is 5%, shared evenly among: the level, discrimination, the parts' levels, the
# spreads, and gaps and new levels.
_SHARE = 0.01
# What matters: a ratio of observed to expected; a mean error in standard deviations; a share of the
# discrimination;
_LEAST_RATIO, _LEAST_ERROR, _LEAST_FALL = 1.1, 0.1, 0.1
# a stability index beyond chance's; and a share of the rows.
_LEAST_PSI, _LEAST_ROWS = 0.02, 0.01
_MOST_NAMED = 3


def of_performance(overall: pd.DataFrame, parts: pd.DataFrame) -> Iterator[str]:
    """``overall`` has a row a measure. ``parts`` has the measures of segments, bands and periods, each with
    its ``where``."""
    scale = overall["development"].get("rmse", np.nan)
    level = overall[overall.index.isin(LEVELS)].iloc[0]
    is_off = level["pvalue"] <= _SHARE and _matters(
        level.name, level["estimate"], level["development"], scale
    )
    if is_off:
        way = "underpredicts" if level["estimate"] > level["development"] else "overpredicts"
        yield f"The model {way}: {_level(level.name, level)}."
    for name, row in overall[overall.index.isin(RANKINGS)].iterrows():
        # A constant score has a Gini of 0 but for rounding.
        if row["pvalue"] <= _SHARE and row["estimate"] < (1 - _LEAST_FALL) * row["expected"] - 1e-9:
            yield (
                f"Discrimination has fallen: the {'Gini' if name == 'gini' else 'R²'} is "
                f"{_interval(row)}, against {row['development']:.2f} in development."
            )
    parts = parts[parts["measure"].isin(LEVELS) & parts["pvalue"].notna()]
    if not is_off:
        found = parts[parts["pvalue"] * len(parts) <= _SHARE].sort_values("pvalue")
        rows = (
            row
            for _, row in found.iterrows()
            if _matters(row["measure"], row["estimate"], row["development"], scale)
        )
        for row in list(rows)[:_MOST_NAMED]:
            yield f"The calibration is off {row['where']}: {_level(row['measure'], row)}."


def of_stability(table: pd.DataFrame) -> Iterator[str]:
    """``table`` is as `stability_table` gives it."""
    moved = table[
        (table["pvalue"] * table["pvalue"].count() <= _SHARE) & (table["psi"] - table["chance"] >= _LEAST_PSI)
    ]
    features = moved.drop(SCORE, errors="ignore").sort_values("psi", ascending=False)
    for name, row in pd.concat([moved[moved.index == SCORE], features.head(_MOST_NAMED)]).iterrows():
        what = "the score" if name == SCORE else name
        yield (
            f"The distribution of {what} has shifted: its stability index (PSI) is {row['psi']:.2f}, "
            f"where chance gives up to {format_number(row['chance'], 2)}."
        )
    if len(features) > _MOST_NAMED:
        yield f"These have shifted too: {list_names(features.index[_MOST_NAMED:], 20)}."
    level = _SHARE / (2 * len(table))
    for name, row in table.iterrows():
        if row["missing_pvalue"] <= level and row["missing"] - row["missing_development"] >= _LEAST_ROWS:
            what = "There is no prediction for" if name == SCORE else f"{name} is missing in"
            yield (
                f"{what} {row['missing']:.1%} of the rows, against {row['missing_development']:.1%} in "
                "development."
            )
        if row["new_levels_pvalue"] <= level and row["new_levels"] >= _LEAST_ROWS:
            yield f"{name} has new levels, which the fit never saw, in {row['new_levels']:.1%} of the rows."


def _matters(measure: str, now: float, then: float, scale: float) -> bool:
    """It must be far both from what it was and from what it should be."""
    if measure == "mean_error":
        return min(abs(now - then), abs(now)) >= _LEAST_ERROR * scale
    return all(max(now / each, each / (now + 1e-300)) >= _LEAST_RATIO for each in (then + 1e-300, 1.0))


def _level(measure: str, row: pd.Series) -> str:
    if measure == "mean_error":
        now, then = (format_number(round(row[name], 9), 3) for name in ("estimate", "development"))
        return f"outcome less prediction is {now} on average, against {then} in development"
    return f"observed/expected is {_interval(row)}, against {row['development']:.2f} in development"


def _interval(row: pd.Series) -> str:
    return f"{row['estimate']:.2f}" + f" ({row['conf_low']:.2f} to {row['conf_high']:.2f})" * bool(
        np.isfinite(row["conf_low"])
    )
