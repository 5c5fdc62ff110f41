"""Tables about the formula's terms: which matter, which were combined, and how collinear they are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats
from mmstats.engine.basis import REMAINDER
from mmstats.results.context import Context, needs_rows
from mmstats.selection.collinear import variance_inflation
from mmstats.single import ModelFit


@dataclass(frozen=True, repr=False)
class Collinearity:
    """``vif`` is each column's variance inflation factor, infinite if the others determine it.
    ``condition_number`` is that of the standardised columns. ``aliased`` names the columns left out."""

    vif: pd.Series
    condition_number: float
    aliased: list[str]

    def __repr__(self) -> str:
        aliased = f"\nAliased: {', '.join(self.aliased)}" if self.aliased else ""
        return (
            f"Variance inflation:\n{self.vif.to_string()}\nCondition number: "
            f"{self.condition_number:.4g}{aliased}"
        )


def term_index(context: Context) -> pd.Index:
    return pd.Index([term.name for term in context.design.terms], name="term")


def per_column(context: Context, values: "pd.Series | np.ndarray") -> np.ndarray:
    """One value a term, repeated for each of its columns."""
    return np.repeat(np.asarray(values), [term.stop - term.start for term in context.design.terms])


def membership(context: Context) -> Bools:
    """Which of the user's terms (rows) each working term (column) stands for."""
    matrix = np.zeros((len(context.design.terms), len(context.basis.terms)), dtype=bool)
    for working, sources in enumerate(context.basis.sources):
        matrix[list(sources), working] = True
    return matrix


def share_out(context: Context, values: Floats) -> Floats:
    """One amount a working term, divided equally among the user's terms behind it."""
    matrix = membership(context)
    return matrix @ (values / matrix.sum(axis=0))


def kept_terms(context: Context, variances: Floats) -> Bools:
    """Whether each of the user's terms has coefficients that are not pruned."""
    return membership(context) @ (variances > 0)


def share_one_precision(fit: ModelFit) -> bool:
    """Whether most terms got the very same variance, as when a crowded model is best left unselected."""
    learned = fit.variances[np.isfinite(fit.variances)]
    return len(learned) > 5 and learned.min() > 0 and np.mean(learned == np.median(learned)) > 0.5


def relevance_table(context: Context, fit: ModelFit) -> pd.DataFrame:
    """A row a term. A combined term shows the precision and the evidence of its set's stronger part."""
    matrix, kept = membership(context), kept_terms(context, fit.variances)
    # Without an intercept a factor also stands for the constant, which says nothing of its relevance.
    rank = np.where(fit.variances > 0, np.nan_to_num(fit.log_bayes_factors, nan=-1e300), -1e301)
    main = np.argmax(np.where(matrix, rank, -np.inf), axis=1)
    present = matrix.any(axis=1)
    with np.errstate(divide="ignore"):
        precision = np.where(present, 1 / fit.variances[main], np.inf)
    columns = {
        "precision": precision,
        "edf": share_out(context, fit.edf),
        "log_bayes_factor": np.where(present, fit.log_bayes_factors[main], 0),
        "kept": kept,
        "status": np.select([kept, present], ["kept", "dropped"], "aliased"),
    }
    return pd.DataFrame(columns, index=term_index(context))


def joint_relevance(context: Context, fits: Sequence[ModelFit], one_prior: bool) -> pd.DataFrame:
    """The same for several models. Unless they have ``one_prior``, a term shows its lowest precision, and
    the evidence that all of them would lose."""
    factors = [fit.log_bayes_factors for fit in fits]
    joint = replace(
        fits[0],
        variances=np.max([fit.variances for fit in fits], axis=0),
        edf=np.sum([fit.edf for fit in fits], axis=0),
        log_bayes_factors=factors[0] if one_prior else np.sum(factors, axis=0),
    )
    return relevance_table(context, joint)


def selected(relevance: pd.DataFrame) -> list[str]:
    """The terms that were kept, the intercept aside."""
    return [name for name in relevance.index[relevance["kept"]] if name != "Intercept"]


def combination_table(context: Context, variances: Floats) -> pd.DataFrame:
    """A row for each feature of each collinear set. ``enough`` says that the set was combined, and that the
    evidence dropped the remainder."""
    basis, terms = context.basis, context.design.terms
    differing = {
        terms[sources[0]].start
        for term, sources, variance in zip(basis.terms, basis.sources, variances, strict=True)
        if term.name == REMAINDER and variance > 0
    }
    rows = [
        (number, context.design.columns[column], abs(weight), int(np.sign(weight)), found.correlation, enough)
        for number, found in enumerate(basis.sets, 1)
        for enough in [found.combined and found.columns[0] not in differing]
        for column, weight in zip(found.columns, found.weights, strict=True)
    ]
    return pd.DataFrame(rows, columns=["set", "term", "weight", "sign", "correlation", "enough"])


def collinearity(context: Context) -> Collinearity:
    """Diagnostics of the columns that vary."""
    cov, names = context.moments.cov, np.array(context.design.columns)
    if np.isnan(cov).any():
        raise needs_rows(f"Measuring the collinearity of {len(names):,} columns")
    varies = np.diag(cov) > 0
    sd = np.sqrt(np.diag(cov)[varies])
    corr = cov[np.ix_(varies, varies)] / np.outer(sd, sd)
    values = np.linalg.eigvalsh(corr) if varies.any() else np.ones(1)
    condition = float(np.sqrt(values[-1] / values[0])) if values[0] > 1e-13 * values[-1] else np.inf
    vif = pd.Series(variance_inflation(corr), names[varies], name="vif")
    return Collinearity(vif, condition, names[list(context.basis.aliased)].tolist())
