"""A kind of term that the package does not know, added as docs/architecture.md says."""

from dataclasses import dataclass

import duckdb
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import mmstats
from mmstats.formula.expansion import TERM_FUNCTIONS
from mmstats.terms import TERM_KINDS
from mmstats.terms.base import Grid, Shaping, SqlPiece, Term, numbers_with_gaps


@pytest.fixture
def hinge_terms(monkeypatch):
    """Defines hinge(x, knot), which is max(x − knot, 0), and 0 where x is missing."""
    # Defining the call registers its name. This entry makes monkeypatch take the name out again.
    monkeypatch.setitem(TERM_FUNCTIONS, "hinge", None)

    @dataclass(frozen=True, eq=False)
    class Hinge(Term):
        knot: float
        highest: float

        is_shaped = keeps_gaps = True

        def read(self, rows, unseen="error"):
            return np.fmax(numbers_with_gaps(self.expression, rows) - self.knot, 0)[:, None]

        @property
        def points(self):
            return self.knot, self.highest

        def at_points(self, points):
            return np.array(self.points)[points, None] - self.knot

        def grid(self, coding, moments, rows, is_refit):
            return Grid.centred(self.points, coding, moments.shares(coding))

        def scorecard_cells(self, is_indicator):
            return None

        def sql_pieces(self, value, coding):
            return [
                SqlPiece(value.is_missing(), np.zeros((1, 1))),
                SqlPiece(value.is_below(self.knot), np.zeros((1, 1))),
                SqlPiece(None, np.array([[0.0], [1.0]]), value.minus(self.knot)),
            ]

        @classmethod
        def is_saved_as(cls, saved):
            return "knot" in saved

    @dataclass(frozen=True)
    class HingeCall(Shaping):
        function = "hinge"

        knot: float = 0.0

        def learn(self, observed):
            highest = float(observed.histogram.values[-1])
            return Hinge(observed.plain.expression, 1, None, float(self.knot), highest)

    monkeypatch.setattr("mmstats.saving.encoding.TERM_KINDS", (Hinge, *TERM_KINDS))


def columns_by_hand(data):
    return np.column_stack([np.ones(len(data)), (data.x - 4).clip(lower=0).fillna(0), data.z])


@pytest.mark.usefixtures("hinge_terms")
def test_a_new_kind_of_term_reaches_every_output(tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.integers(0, 11, 2000).astype(float), "z": rng.normal(size=2000)})
    data.loc[::50, "x"] = np.nan
    x = columns_by_hand(data)
    data["y"] = rng.poisson(np.exp(x @ [0.2, 0.25, 0.3]))
    new = pd.DataFrame({"x": [-3, 4, 4.5, 9, 14, np.nan], "z": [1, 0.5, -1, -2, 0.3, 2]})
    name = "hinge(x, 4)"

    result = mmstats.fit(f"y ~ {name} + z", data, family="poisson", select=False)
    coefs = sm.GLM(data.y, x, sm.families.Poisson()).fit().params.to_numpy()
    expected = np.exp(columns_by_hand(new) @ coefs)
    parts = ((columns_by_hand(new) - x.mean(axis=0)) * coefs)[:, 1:]

    result.save(tmp_path / "model.json")
    for model in (result, mmstats.load(tmp_path / "model.json")):
        assert_allclose(model.predict(new), expected, rtol=1e-6)

        effects = model.effects().query("term == @name")
        assert effects.value.tolist() == [4, 10]
        assert_allclose(effects.effect, coefs[1] * (np.array([0, 6]) - x[:, 1].mean()), rtol=1e-6)

        reasons = model.reasons(new, n=1)
        is_raised = parts.max(axis=1) > 0
        assert reasons.reason_1.notna().tolist() == is_raised.tolist()
        assert reasons.reason_1[is_raised].tolist() == [
            [name, "z"][at] for at in parts[is_raised].argmax(axis=1)
        ]
        assert_allclose(reasons.cost_1[is_raised], parts[is_raised].max(axis=1), rtol=1e-6)

        relativities = model.relativities().query("term == @name")
        assert relativities.level.tolist() == [4, 10]
        assert_allclose(relativities.estimate, np.exp([0, 6 * coefs[1]]), rtol=1e-6)

        with duckdb.connect() as database:
            database.from_df(new).create("new_rows")
            scored = database.sql(model.to_sql("new_rows", "duckdb")).df()
        assert_allclose(scored.prediction, expected, rtol=1e-6)

    # The evidence keeps so strong an effect, and hardly shrinks it.
    selected = mmstats.fit(f"y ~ {name} + z", data, family="poisson")
    assert_allclose(selected.predict(new), expected, rtol=0.01)
    assert name in str(selected.summary())
