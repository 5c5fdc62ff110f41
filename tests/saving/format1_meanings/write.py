"""Formulas that meant something else in format 1.

Run with the last release of that format, this wrote the models beside it and their predictions.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import mmstats

FOLDER = Path(__file__).parent
ROW = np.arange(60)
DATA = pd.DataFrame(
    {
        "y": ROW * 7 % 11 / 4,
        "x": (ROW * 17 % 31 - 15) / 20,
        "z": 1.5 + ROW * 13 % 29 / 8,
        "k": ROW % 4,
        "t": ROW % 7 < 3,
        "big": 2**54 + ROW * 5,
        "level": pd.Categorical(ROW // 3 % 3 * 10),
        "gaps": np.where(ROW % 9, ROW / 4, np.nan),
        "when": pd.date_range("2024-12-20", periods=60, freq="17h", tz="America/New_York"),
    }
)
NEW = DATA[:20].assign(when=DATA.when.dt.tz_convert("UTC"))
FUNCTIONS = {"filled": lambda values: values.fillna(0)}
FORMULAS = {
    "functions": "y ~ pmax(x, z - 3, z) + log(z, x) + round(x, 1) + exp(t) + scale(k) + as.numeric(level)"
    " + ifelse(sqrt(x) > 0.5, 1, 0) + filled(gaps)",
    "operators": "y ~ I(k == t | (z > 4)) + I((x > 0) + (z > 3)) + I(-t) + I(sqrt(x) > 0.5) + I(big % 10)"
    " + k.astype(str) + I(when.dt.month & 1) + I(when.dt.year ** 3 * x) + when.dt.hour",
}

if __name__ == "__main__":
    predictions = {}
    for name, formula in FORMULAS.items():
        result = mmstats.fit(formula, DATA, select=False, namespace=FUNCTIONS)
        result.save(FOLDER / f"{name}.model.json")
        predictions[name] = result.predict(NEW).tolist()
    (FOLDER / "predictions.json").write_text(json.dumps(predictions) + "\n")
