"""What the residuals about the groups' own fits show of their variance: by row, or by cluster."""

from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import add_by, trace
from mmstats.engine.problem import Problem
from mmstats.families import Family
from mmstats.inference.clusters import cluster_scatter
from mmstats.inference.crossed import Spanning
from mmstats.inference.own_fits import OwnFits, without_rounding
from mmstats.inference.sandwich import row_leverage
from mmstats.inference.scatter import Frame
from mmstats.threads import thread_count

# At this many residual degrees of freedom, a group's own shape counts as much as the common one.
SHAPE_DF = 30.0


class Residuals(NamedTuple):
    """By group. ``meat`` and ``lone`` are as in `Meat`, on the own axes. The dispersion is ``squares`` over
    ``information``. The rest is as in `GroupScatter`."""

    meat: Floats
    lone: Floats
    squares: Floats
    information: Floats
    df: Floats
    excess: Floats
    skew: Floats
    gap: Floats
    kurtosis: float = 0.0
    spanning: Spanning | None = None


def row_residuals(problem: Problem, fits: OwnFits) -> Residuals:
    """A fit follows its noisiest rows most closely, so each squared residual is divided by (1 − h)², and in a
    large group, where a high leverage stands out, by up to (1 − h)³ (HC3 and HC4). That overstates an even
    variance, which is undone as far as normal features would explain it."""
    inverse, rows, frame = fits.roots[1], problem.totals.rows, fits.frame
    left = without_rounding(rows - fits.leverage)
    power = 2 + left / (left + SHAPE_DF)
    *grams, powers, reach, reach_squares = problem.rows.total(
        partial(_row_sums, problem.family, frame, fits.own, fits.terms, power), problem.rows.apart
    )
    meat, expected, lone = (inverse.mT @ gram @ inverse for gram in grams)
    squares, information, thirds, fourths, even_fourths, gap, size, size_squares = powers.T + 1e-150
    df = without_rounding(np.minimum(size**2 / size_squares, left) * (size > 1e-149))
    values, axes = np.linalg.eigh(expected + lone)
    most = (rows / np.maximum(left - 2, 1e-3)) ** power
    undo = axes / np.sqrt(np.clip(values, 1, np.maximum(most, 1)[:, None]))[:, None, :] @ axes.mT
    with np.errstate(all="ignore"):
        # A sample of normal errors shows a squared skewness of 6/n.
        skew = np.nan_to_num((thirds / squares) ** 2 / squares - 6 / rows**2)
        scale = squares.sum() / information.sum()
        kurtosis = np.nan_to_num(fourths.sum() / scale / scale / even_fourths.sum() - 3, posinf=0)
        excess = np.nan_to_num(reach_squares / (reach**2 + 1e-300)) - 1 / rows[:, None]
    return Residuals(
        meat=undo @ meat @ undo,
        lone=lone,
        squares=squares,
        information=information,
        df=df,
        excess=np.maximum(excess, 0),
        skew=np.clip(skew, 0, 1) * (df > 2),
        gap=gap / information * (df >= 1),
        kurtosis=max(float(kurtosis), 0),
    )


def _row_sums(family: Family, frame: Frame, own: Ints, terms: Ints, power: Floats, block: Block) -> Parts:
    score, information, leverage, factor = row_leverage(family, frame, block)
    rows, eta, mine = block.rows, block.predictor(frame.coefs), block.select(own)
    left, square = information * (1 - leverage) * (factor > 0), score**2
    stretch = factor ** (power[block.unit_of_row()] - 1)
    meat, lone = mine.gram(rows * square * factor * stretch), rows * information * (factor == 0)
    excess = family.deviance(family.within_range(eta), block.y) - family.row_terms(eta, block.y).pearson
    # A sampling weight makes a row count for more without making it any less variable.
    size = information * (block.repeats if block.sampled else 1)
    powers = [square, left, square * score, square**2, left**2, excess * information * block.weight / rows]
    powers += [size * (1 - leverage) * (factor > 0), size**2 * (1 - leverage) * (factor > 0)]
    root = frame.root[:, own, : len(own)]
    reach = (
        np.add.reduceat(mine.along(root @ root.mT) ** 2, np.flatnonzero(np.diff(terms, prepend=-1))) * size
    )
    return (
        meat,
        mine.gram(rows * information * stretch),
        mine.gram(lone) if lone.any() else np.zeros_like(meat),
        block.sum((rows * np.array(powers)).T),
        block.sum((rows * reach).T),
        block.sum((rows * reach**2).T),
    )


def cluster_residuals(problem: Problem, fits: OwnFits) -> Residuals:
    found, cells = cluster_scatter(problem.rows, problem.family, problem.rows.apart, fits.frame)
    (root, inverse), own = fits.roots, slice(len(fits.own))
    meat, lone = found.squares, found.lone[:, own, own]
    df, zeros = np.bincount(cells.unit) - 1.0, np.zeros(len(meat))
    measured = without_rounding(trace(inverse.mT, root) - trace(lone))
    noise = add_by(fits.terms, found.noise.T, fits.terms.max() + 1).T / np.bincount(fits.terms)
    return Residuals(
        *(meat, lone, trace(meat), measured, df * (measured > 0)),
        *(np.maximum(noise - 1 / np.maximum(df, 1)[:, None], 0), zeros, zeros),
        spanning=Spanning.of(cells, root, thread_count(problem.control)),
    )
