"""One model or Gaussian, in the form in which it is compared with another."""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Floats
from mmstats.encoding.coding import Coding, layout_coding, plain_coding
from mmstats.inference.contrasts import ComparedEstimate, OwnSandwich, Sandwich
from mmstats.inference.estimate import Estimate, dense
from mmstats.records.record import SingleRecord
from mmstats.similarity import Gaussian


@dataclass(frozen=True)
class Fitted:
    """What is None is unknown. ``centre`` is the average row of the design. ``variance`` is the residual
    variance of a plain linear model."""

    compared: ComparedEstimate
    coding: Coding
    named: bool = True
    link: str | None = None
    response: str | None = None
    event: str | None = None
    rows: float | None = None
    centre: Floats | None = None
    variance: float | None = None


FLAGS = {"True": "1", "False": "0"}


def with_rounding(fit: Fitted) -> Fitted:
    """A perfect fit's variances are smaller than the rounding in its coefficients, which is no evidence."""
    compared = fit.compared
    rounding = 1e-13 * np.linalg.norm(compared.coefs * compared.scale) / compared.scale
    return replace(fit, compared=replace(compared, cov=compared.cov + np.diag(rounding**2)))


def of_gaussian(given: Gaussian) -> Fitted:
    """A coefficient with an infinite variance is not estimable."""
    variances = np.diag(given.cov)
    known = np.isfinite(variances)
    compared = ComparedEstimate(
        np.where(known, given.mean, 0),
        np.where(np.isfinite(given.cov), given.cov, 0),
        np.eye(len(known))[:, ~known],
        1 / np.sqrt(np.where(known & (variances > 0), variances, 1)),
    )
    return Fitted(compared, plain_coding(given.names or range(len(known))), named=given.names is not None)


def of_record(record: SingleRecord, estimate: Estimate) -> Fitted:
    """Our own model, by its unpruned estimate."""
    design, columns, rows, width = record.design, record.columns, record.model.rows, len(estimate.coefs)
    sandwich = _sandwich(estimate, rows, columns.rank)
    cov, unknown = np.zeros((width, width)), np.eye(width)
    if estimate.cov is not None:
        cov = estimate.cov.between()
        unknown = np.hstack(
            [dense(estimate.null, width), dense(columns.aliases, width), unknown[:, estimate.unmeasured]]
        )
    plain = record.family.is_linear and estimate.cov_type == "nonrobust" and estimate.cov is not None
    event = None if design.response_levels is None else str(design.response_levels[1])
    return Fitted(
        ComparedEstimate(
            estimate.coefs,
            cov,
            unknown,
            columns.sizes,
            np.inf if sandwich else estimate.df or np.inf,
            sandwich,
        ),
        layout_coding(design.layout),
        link=record.family.link.name,
        response=design.response,
        event=event and FLAGS.get(event, event),
        rows=rows,
        centre=columns.mean,
        variance=estimate.dispersion if plain else None,
    )


def _sandwich(estimate: Estimate, rows: float, rank: int) -> Sandwich | OwnSandwich | None:
    """One without degrees of freedom of its own is judged, cautiously, by its number of rows or clusters."""
    if estimate.cov_type == "nonrobust" or estimate.cov is None:
        return None
    if estimate.column_df is not None:
        return OwnSandwich(estimate)
    clusters, spare = estimate.df + 1, max(rows - rank, 1)
    if estimate.cov_type == "cluster":
        return Sandwich(clusters, rank, clusters / estimate.df * (rows - 1) / spare)
    return Sandwich(rows, rank, {"HC0": 1.0, "HC1": rows / spare}.get(estimate.cov_type))
