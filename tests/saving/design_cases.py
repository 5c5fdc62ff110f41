"""Designs with every kind of label, constant, transform and contrast.

format1_designs.json holds what the last release of format 1 saved for each, and its encoding of `NEW`.
"""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import patsy

from mmstats import KMeans

ROW = np.arange(60)
LABELS = {
    "ints": [10, 2, 2**60 + 1],
    "huge": [2**100, 2, -(2**70)],
    "floats": [0.1, 2.0, -1e-9],
    "bools": [True, False, True],
    "dates": [datetime.date(2024, month, 1) for month in (3, 1, 2)],
    "times": [datetime.time(hour) for hour in (3, 1, 2)],
    "stamps": pd.date_range("2024", periods=3, freq="ns"),
    "zoned": pd.date_range("2024-03-30", periods=3, tz="Europe/London"),
    "periods": pd.period_range("2024", periods=3, freq="M"),
    "durations": pd.to_timedelta([1, 2, 3], unit="D"),
    "tuples": [(1, "b"), (1, "a"), (0, "c")],
    "mixed": ["a", 1, b"b"],
    "intervals": pd.cut([1, 5, 9], [-np.inf, 2, 6, np.inf]),
    "decimals": [Decimal("1.50"), Decimal.from_float(1e-300), Decimal("2E+30")],
    "uuids": [uuid.UUID(int=number) for number in (3, 1, 2)],
}
DATA = pd.DataFrame(
    {
        "y": ROW * 7 % 11 / 4,
        "x": (ROW * 17 % 31 - 15) / 8,
        "z": 1 + ROW * 13 % 29 / 8,
        "k": 1 + ROW % 4,
        "a": np.array(["low", "Mid", "top"])[ROW // 2 % 3],
        "b": np.array(["u", "v"])[ROW // 7 % 2],
        "one": "only",
        "many": ROW % 12,
        "gaps": np.where(ROW % 9, ROW / 4, np.nan),
        "ranked": pd.Categorical.from_codes(ROW % 3, ["s", "m", "l", "xl"], ordered=True),
        **{name: pd.Series(labels).iloc[ROW % 3].array for name, labels in LABELS.items()},
    }
)
NEW = DATA[:4].assign(x=[-3.0, 0.3, 1.1, 4.0], z=[0.5, 2.2, 3.3, 9.0])


class Share:
    def memorize_chunk(self, x):
        self.totals = {"all": np.full(200, x.sum())}

    def memorize_finish(self):
        pass

    def transform(self, x):
        return x / self.totals["all"][0]


FUNCTIONS = {"half": lambda x: x / 2, "share": patsy.stateful_transform(Share), "len": len}
NAMESPACE = FUNCTIONS | {
    "CAP": np.float32(2),
    "ZEROS": np.zeros(20_000),
    "GRID": np.asfortranarray(np.arange(120).reshape(40, 3)),
    "FLAGS": np.arange(200) % 2 == 0,
    "WORDS": np.array(["low", "a longer one"]),
    "OBJECTS": np.array(["top", 1, None], dtype=object),
    "LOOKUP": {"low": 1, "Mid": np.inf, "top": 3},
    "SERIES": pd.Series([1.0, 2.0, 4.0], ["low", "Mid", "top"]),
    "BANDS": pd.Series([1.0, 2.0], pd.IntervalIndex.from_breaks([0, 2, 10])),
    "INDEX": pd.Index(["low"]),
    "SOME": frozenset({1, 3}),
    "FEW": range(2, 1000),
    "SPLINE": {"df": 4, "degree": 2},
    "START": datetime.date(2024, 1, 15),
}
FORMULAS = [
    "y ~ 1",
    "b ~ 0 + a * x + one",
    "k + many ~ a:b + C(many, Treatment(5)) + C(many, Sum):x",
    "center(y) ~ C(k, Poly) + C(a, Helmert) * C(b, Diff) + C(a, [[1, 0], [0, 2], [3, 3]]):z",
    "y ~ center(x) + standardize(z, ddof=1) + scale(np.column_stack([x, z]))"
    " + poly(x, 3) + poly(z, 2, raw=TRUE)",
    "y ~ bs(center(z), df=5) + bs(x, **SPLINE) + cr(z, df=3) + cc(x, df=4, constraints='center')",
    "y ~ te(cr(x, df=3), cc(z, df=3), constraints='center') + te(cr(x, df=3), cr(z, df=3))",
    "y ~ I(x - x.mean()) + I(z / z.std() + np.var(x) + max(x)) + gaps.fillna(gaps.median()) + log(gaps)",
    "y ~ I((zoned - zoned.min()).dt.days) + ranked.cat.codes + I(dates > pd.Timestamp(START)) + a.str[:2]",
    "y ~ I(-x // 2 % 3 + +z ** 2 / 4) + I(~(x > 0) & (z <= 2) | (a != 'top')) + x.clip(-1e999, CAP)",
    "y ~ I(x if 0 < CAP <= 5 and not None else z) + I(z * (0 or 1 << 2)) + I(x * ('low' in LOOKUP))",
    "y ~ I(x.values[..., None] * GRID[1, ::2]) + I(mixed == b'b') + pd.cut(z, [0, 2, 10])",
    "y ~ I(x + ZEROS[7] + FLAGS[0]) + a.isin(WORDS) + a.isin(OBJECTS) + a.isin(INDEX) + a.isin({'Mid'})",
    "y ~ a.map({**LOOKUP, 'Mid': pi}) + a.map(SERIES) + z.map(BANDS) + k.isin(SOME) + k.isin(FEW)",
    "y ~ half(x) + share(z) + I(x * len(WORDS)) + offset(log(z))",
]
CASES = {
    **{formula: (formula, {}) for formula in FORMULAS},
    **{name: (f"y ~ C({name})", {"groups": [name, "b"]}) for name in LABELS},
    "roles": ("k ~ x", {"family": "poisson", "groups": "a", "exposure": "z", "offset": "x", "clusters": "b"}),
    "proportion": ("I(1 / k) ~ x", {"family": "binomial", "var_weights": "k", "freq_weights": "k"}),
    "shared factors": ("y ~ x + a", {"groups": KMeans(3, ["z", "a", "b"]), "gating": "~ b + x + z + k"}),
}


def encoded(design):
    rows = design.encode(NEW, unseen="nan", response=True)
    arrays = {
        name: getattr(rows, name) for name in ("x", "complete", "offset", "groups", "gating", "y", "trials")
    }
    arrays = {name: array.tolist() for name, array in arrays.items() if array is not None}
    about = (design.spans, design.counts, design.roles, design.factor_levels, design.event, design.variables)
    groups = None if design.group_labels is None else design.group_labels.tolist()
    # The stored text is the first release's, whose name for a span of columns was Term.
    return arrays, repr((design.columns, design.gating_columns, groups, *about)).replace("Span(", "Term(")
