"""The checks that the parts of a loaded record fit each other, so that nothing fails obscurely later."""

from collections.abc import Iterable
from dataclasses import fields
from itertools import chain

import numpy as np

from mmstats.errors import expect
from mmstats.inference.estimate import Estimate
from mmstats.records.record import GroupTotals, Record, SeveralRecord, SingleRecord
from mmstats.records.several import MixtureRecord, MultilevelRecord
from mmstats.runtime.lazy import Lazy
from mmstats.scoring.snapshot import Development


def check_record(record: Record) -> None:
    """Raise ValueError unless each array has its shape, and each position its range."""
    columns, width, n_groups = record.columns, len(record.design.columns), len(record.totals.count)
    grouping, scoring = record.design.grouping, record.scoring
    expect(n_groups == (1 if grouping is None else len(grouping.values)), "totals for each group")
    _shaped(
        record.totals, (n_groups,), *(field.name for field in fields(GroupTotals) if field.name != "sampled")
    )
    _shaped(columns, (width,), "mean", "sd", "is_indicator", "vif")
    _within(
        [*columns.aliased, *columns.lone(), *(j for found in columns.sets for j in found.columns)],
        width,
        "columns",
    )
    expect(columns.aliases is None or columns.aliases.shape[0] == width, "aliases of the design's columns")
    expect(len(record.models) == len(scoring.coefs) and 0 < columns.rank <= width, "a record for each model")
    relevances = [each.relevance for model in record.models for each in (model, model.unpruned()) if each]
    for relevance in (record.relevance, *relevances):
        _shaped(relevance, (len(record.design.spans),), "kept", "precision", "edf", "log_bayes_factor")
        expect(len(relevance.enough) == len(columns.sets), "a verdict on each collinear set")
    for model in record.models:
        for estimate in filter(None, (model.estimate(), model.alone())):
            _check_estimate(estimate, width)
    _check_shapes(record)
    if record.development:
        _check_development(record, record.development)
    if isinstance(record, SingleRecord):
        expect(scoring.is_single, "one model")
        _within(record.groups or (), n_groups, "groups")
    if isinstance(record, SeveralRecord):
        expect(len(record.estimates) == len(record.models), "an estimate for each model")
        _shaped(record, (len(record.design.spans),), "spread")
    if isinstance(record, MultilevelRecord):
        _check_multilevel(record, n_groups, width)
    if isinstance(record, MixtureRecord):
        if scoring.gate is None:
            raise ValueError("expected a gate")
        _shaped(record, (len(record.models),), "proportions")
        _check_estimate(record.joint, scoring.coefs.size + scoring.gate.size)


def _check_estimate(estimate: Estimate, width: int) -> None:
    _shaped(estimate, (width,), "coefs")
    _shaped(estimate, (width,), "column_df")
    _within(estimate.separating or (), width, "columns")
    for profile in estimate.profiles():
        _within([profile.column], width, "columns")
        _shaped(profile, (max(profile.roots.size, 1),), "roots", "values")
    expect(
        all(found is None or found.shape[0] == width for found in (estimate.null, estimate.lone())),
        "directions",
    )
    if (cov := estimate.cov) is not None:
        _shaped(cov, (width, cov.root.shape[-1]), "root")
        _shaped(cov, cov.root.shape[1:], "signs")
        _shaped(cov, (width,), "diagonal")


def _check_development(record: Record, development: Development) -> None:
    sizes = {each.name: len(each.levels or ()) for each in record.design.terms.values()}
    for totals in development.levels():
        _shaped(totals, (sizes[totals.name],), "rows", "events", "exposure")
    if (snapshot := development.snapshot()) is None:
        return
    expect(
        snapshot.spreads and snapshot.spreads[0].cuts is not None and len(snapshot.performance) in (0, 3),
        "the score's bands",
    )
    for spread in snapshot.spreads:
        _shaped(spread, (spread.counts.size if spread.cuts is None else spread.cuts.size + 1,), "counts")
    for performance in snapshot.performance:
        _shaped(
            performance, shape := (performance.rows.size,), "rows", "units", "weight", "observed", "expected"
        )
        for figure in performance.figures:
            _shaped(figure, shape, "values", "errors")


def _check_shapes(record: Record) -> None:
    design = record.design
    factors = {factor.name: factor for factor in (*design.layout.terms.values(), *design.coded.values())}
    widths = {term.name: term.width for term in design.spans}
    for shape in record.shapes:
        factor = factors[shape.name]
        _shaped(shape, (len(factor.levels or ()),), "rows", "cases", "response", "at_risk")
        _shaped(shape, (factor.n_cells + 1,), "errors")
        _shaped(shape, (factor.width, factor.width), "prior")
        _shaped(shape, (widths.get(shape.name, 0),) * 2, "frozen")
    coded = [shape.name for shape in record.shapes if shape.errors is not None]
    expect(coded == [factor.name for factor in design.coded.values()], "errors of each coded factor")
    expect(
        all(set(test.terms) <= {*factors, *record.term_names} for test in record.term_tests()),
        "tests of known terms",
    )


def _check_multilevel(record: MultilevelRecord, n_groups: int, width: int) -> None:
    expect(
        record.scoring.assignment is not None and len(record.posteriors) in (0, n_groups),
        "a model for each group",
    )
    for estimate in filter(None, (*record.posteriors, record.unseen, record.common)):
        _check_estimate(estimate, width)
    _shaped(record.information, (n_groups, 2), "own", "among_all", "in_model", "dispersions", "df")
    _shaped(record, (len(record.models),), "sets")
    expect(set(record.sets.tolist()) == set(range(record.n_slope_sets)), "a slope set for each model")
    expect(len(record.roots) in (0, 2) and len(record.terms()) in (0, len(record.design.spans)), "each test")
    expect(len(record.not_estimable) == len(record.design.spans), "groups for each term")
    _within(
        chain(record.separated, *record.not_estimable, *(p for step in record.steps for p in step.parts)),
        n_groups,
        "groups",
    )
    _within(record.missed_curves, width, "columns")
    pairs = (*record.shown(), *(record.pairs() or ()))
    _within((model for pair in pairs for model in (pair.first, pair.second)), len(record.models), "models")
    if (tree := record.tree) is not None:
        _shaped(tree, (n_groups - 1,), "heights")
        joined = tree.children.reshape(n_groups - 1, 2)
        earlier = joined.max(axis=1, initial=0) < np.arange(n_groups, tree.root + 1)
        expect(earlier.all() and sorted(joined.flat) == list(range(tree.root)), "a tree")


def _shaped(record: object, shape: tuple[int, ...], *names: str) -> None:
    for name in names:
        value = getattr(record, name)
        value = value() if isinstance(value, Lazy) else value
        expect(value is None or value.shape == shape, f"{name} of the shape {shape}")


def _within(positions: Iterable[int], size: int, what: str) -> None:
    expect(all(0 <= position < size for position in positions), f"known {what}")
