"""Data and checks that the tests of hard cases and of saving share."""

import warnings

import numpy as np
import pandas as pd
from scipy import special

import mmstats

# A mixture is held at two components, so that its tests of their number need few refits.
_MIXTURE = {"components": 2, "merge": False, "control": mmstats.Control(restarts=2, permutations=3)}
KINDS = {
    "single": {},
    "multilevel": {"groups": "g"},
    "mixture": _MIXTURE,
    "mixture of groups": _MIXTURE | {"groups": "g"},
}


def make_frame(n=240, seed=0):
    """Groups north and south have one model, and east and west another. Floats are exact in float32."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": np.round(rng.normal(size=n) * 64) / 64,
            "k": rng.integers(1, 4, n),
            "a": rng.choice(["low", "mid", "top"], n),
            "flag": rng.random(n) < 0.5,
            "g": np.resize(["north", "east", "south", "west", "north"], n),
            "t": rng.integers(1, 5, n) / 2,
        }
    )
    side = np.where(frame.g.isin(["north", "south"]), 1, -1)
    eta = side * (frame.x + 0.5) + 0.5 * (frame.a == "top")
    return frame.assign(
        y=np.round((3 * eta + rng.normal(size=n)) * 64) / 64,
        event=1 * (rng.random(n) < special.expit(1.5 * eta)),
        claims=rng.poisson(frame.t * np.exp(1.5 + 0.7 * eta)),
    )


def fit(formula, data, kind, **options):
    """A fit whose troubles, if any, came as one warning and stand in its summary."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        warnings.simplefilter("always", mmstats.MMStatsWarning)
        result = mmstats.fit(formula, data, **KINDS[kind] | options)
    troubles = result.warnings
    assert [str(item.message) for item in caught] == [" ".join(troubles)] * bool(troubles)
    assert all(squeezed(text) in squeezed(result.summary()) for text in troubles)
    return result


def squeezed(text):
    """Text without its spaces, so that the wrapping of lines does not matter."""
    return "".join(str(text).split())
