"""The file's "model" section: the scoring model, with its coefficients by name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmstats.arrays import Floats
from mmstats.encoding.schema import read_design, write_design
from mmstats.encoding.values import expect
from mmstats.families import make_family
from mmstats.saving.values import read_array, read_number
from mmstats.scoring.model import ScoringModel


def write_scoring(model: ScoringModel) -> dict[str, Any]:
    family, labels, columns = model.family, model.labels, model.design.columns
    saved: dict[str, Any] = {
        "family": {
            "name": family.name,
            "link": family.link.name,
            "shape": family.shape,
            "shape_estimated": model.design.family.needs_shape,
        },
        "encoding": write_design(model.design),
        "coefficients": {
            label: _named(columns, coefs) for label, coefs in zip(labels, model.coefs, strict=True)
        },
    }
    if model.assignment is not None and model.pooled is not None:
        saved |= {
            "assignment": [labels[m] for m in model.assignment],
            "pooled": _named(columns, model.pooled),
        }
    if model.effects:
        coded = zip(model.design.coded.values(), model.effects, strict=True)
        saved["level_effects"] = {factor.expression.name: own.tolist() for factor, own in coded}
    if model.shifts is not None:
        saved["intercept_shifts"] = model.shifts.tolist()
    if model.gate is not None:
        # The gate always has a constant, which stands for the gating formula's own.
        names = model.design.gating_columns or ()
        saved["gate"] = {
            label: _named(names, row[1:]) | {"Intercept": row[0]}
            for label, row in zip(labels, model.gate, strict=True)
        }
    return saved if model.membership is None else saved | {"membership": model.membership.tolist()}


def read_scoring(saved: Mapping[str, Any], functions: Mapping[str, Any]) -> ScoringModel:
    named = saved["family"]
    family = make_family(
        named["name"], named["link"], None if named["shape"] is None else read_number(named["shape"])
    )
    design = read_design(
        saved["encoding"], replace(family, shape=None) if named["shape_estimated"] else family, functions
    )
    labels = {f"M{m + 1}": m for m in range(len(saved["coefficients"]))}
    expect(labels, "a model")
    model = ScoringModel(
        design,
        family,
        np.array([_in_order(design.columns, saved["coefficients"][label]) for label in labels]),
        effects=tuple(
            read_array(saved["level_effects"][each.expression.name]) for each in design.coded.values()
        ),
    )
    for factor, own in zip(design.coded.values(), model.effects, strict=True):
        expect(own.shape == (factor.n_cells,) and np.isfinite(own).all(), "an effect for each level")
    n_groups = None if design.grouping is None else len(design.grouping.values)
    if "assignment" in saved:
        assignment = np.array([labels[label] for label in saved["assignment"]], np.intp)
        expect(len(assignment) == n_groups and len(set(assignment)) == len(labels), "a model for each group")
        shifts = read_array(saved["intercept_shifts"]) if "intercept_shifts" in saved else None
        expect(
            shifts is None
            or (shifts.shape == (n_groups,) and np.isfinite(shifts).all() and "Intercept" in design.columns),
            "a shift of the intercept for each group",
        )
        return replace(
            model, assignment=assignment, pooled=_in_order(design.columns, saved["pooled"]), shifts=shifts
        )
    if "gate" not in saved:
        expect(len(labels) == 1, "one model")
        return model
    names = ["Intercept", *(design.gating_columns or ())]
    gate = np.array([_in_order(names, saved["gate"][label]) for label in labels])
    gate[:, 1:] *= [name != "Intercept" for name in names[1:]]
    membership = None if n_groups is None else read_array(saved["membership"]).reshape(n_groups, len(labels))
    return replace(model, gate=gate, membership=membership)


def _named(names: Sequence[str], values: Floats) -> dict[str, float]:
    return dict(zip(names, values.tolist(), strict=True))


def _in_order(names: Sequence[str], saved: Mapping[str, Any]) -> Floats:
    values = np.array([read_number(saved[name]) for name in names])
    expect(saved.keys() == set(names) and np.isfinite(values).all(), "a finite coefficient for each column")
    return values
