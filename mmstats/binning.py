"""Let the response choose the bins of a draft design."""

from collections.abc import Mapping
from dataclasses import replace

from mmstats.encoding import Design, Sample
from mmstats.encoding.factors import Factor
from mmstats.engine.rows import Rows
from mmstats.formula.shaping import Shaping
from mmstats.options import Options
from mmstats.pipeline import blas_threads, memory_rows, refusing_breakdown
from mmstats.posing import coded_factors, pose, sign_of
from mmstats.selection.binning import BinRule, choose_bins

_DIRECTIONS = {None: (0,), "up": (1,), "down": (-1,), "auto": (1, -1)}


def bins_of_sample(
    options: Options, sample: Sample, draft: Design, shapings: Mapping[str, Shaping]
) -> dict[str, Factor]:
    """`bins_of_rows` for rows in this process."""
    return bins_of_rows(options, memory_rows(draft, sample, options.control), draft, shapings)


def bins_of_rows(
    options: Options, rows: Rows, draft: Design, shapings: Mapping[str, Shaping]
) -> dict[str, Factor]:
    """The draft's leading coded factors, with their bins. Each group has its own intercept meanwhile."""
    rules, factors, fine = [], coded_factors(draft), {}
    for code, shaping in shapings.items():
        fine[code] = binning = draft.coded[code].binning
        assert binning is not None
        sign = sign_of(draft.coded[code], options)
        directions = (sign,) if sign else _DIRECTIONS[shaping.monotone if binning.ordered else None]
        rules.append(BinRule(binning.free, binning.ordered, shaping.min_share, directions, binning.chosen))
    plain = replace(options, combine=False, keep=(), precision={}, signs={}, vary=None)
    with blas_threads(draft), refusing_breakdown(draft):
        problem = pose(draft, rows, plain)[0]
        found = choose_bins(
            problem, factors.with_groups(rows.n_groups) if rows.n_groups > 1 else factors, rules
        )
    return {
        code: draft.coded[code].binned(binning.merged(*chosen))
        for (code, binning), chosen in zip(fine.items(), found, strict=True)
        if binning
    }
