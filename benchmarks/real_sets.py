"""The real grouped data sets, read from a folder that holds specs.json, peers.csv, folds/ and the files."""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

# These have too few rows to rank methods.
TINY = ("cbpp", "betablocker", "mass_insurance")


@dataclass(frozen=True)
class RealSet:
    """The complete rows of one set, with the fold of each."""

    name: str
    data: pd.DataFrame
    folds: pd.Series
    formula: str
    family: str
    groups: str
    exposure: str | None

    @property
    def options(self):
        return {"groups": self.groups, "family": self.family, "exposure": self.exposure}

    @property
    def response(self):
        return self.formula.split("~")[0].strip()


def real_sets(folder, names=None):
    folder = Path(folder)
    for spec in json.loads((folder / "specs.json").read_text()):
        if names is None or spec["name"] in names:
            folds = pd.read_csv(folder / spec["folds"], index_col="row")["fold"]
            data = pd.read_csv(folder / spec["file"]).loc[folds.index]
            yield RealSet(
                spec["name"], data, folds, *(spec[key] for key in ("formula", "family", "groups", "exposure"))
            )


def peer_losses(folder):
    """Held-out loss: a row a set, and a column a method."""
    return pd.read_csv(Path(folder) / "peers.csv").pivot(index="dataset", columns="method", values="loss")
