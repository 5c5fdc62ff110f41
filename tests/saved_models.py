"""The saved models that every later release must open, and the command that writes them.

``python -m tests.saved_models`` refits those of the present format version.
With ``--summaries`` it keeps every model and its predictions, and renews only the summaries' wording.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import get_args, get_origin

import numpy as np
from mmstats.encoding.records import field_types

import mmstats
from mmstats.results import saving
from mmstats.results.loading import RESULTS
from tests.hard_cases import fit, make_frame

FOLDER = Path(__file__).with_name("saved")
FITS = {
    "model": (
        "event ~ bs(x, df=4) + C(a, Sum) + standardize(t):flag",
        "single",
        {"freq_weights": "k"},
    ),
    "multilevel": ("claims ~ poly(x, 2) + a", "multilevel", {"family": "poisson", "exposure": "t"}),
    "segments": (
        "y ~ cr(x, df=3, constraints='center')",
        "multilevel",
        {"groups": mmstats.KMeans(3, ["x", "a"]), "merge": "clique", "shrink": False},
    ),
    "mixture": ("y ~ center(x) + a", "mixture", {"gating": "~ g + log(t)"}),
    "mixture_of_groups": ("event ~ x", "mixture of groups", {}),
}
NAMES = (*FITS, "one_of_several", "component")
NEW_ROWS = {
    "x": [-4.0, -0.5, 0.25, 1.0, 5.0],
    "a": ["low", "mid", "top", "mid", "top"],
    "flag": [True, False, True, True, False],
    "g": ["north", "east", "south", "west", "east"],
    "t": [0.5, 1.0, 2.0, 3.0, 1.5],
}


def fit_all():
    """A result of each kind, by name."""
    frame = make_frame()
    results = {name: fit(formula, frame, kind, **options) for name, (formula, kind, options) in FITS.items()}
    parts = {"one_of_several": results["multilevel"], "component": results["mixture"]}
    return results | {name: whole.models["M2"] for name, whole in parts.items()}


def predictions(result):
    """The means and intervals of the new rows."""
    return result.get_prediction(NEW_ROWS).summary_frame().to_dict("list")


def schema():
    """The fields of every record that a file can hold, with their types."""
    found = {}

    def describe(hint):
        if dataclasses.is_dataclass(hint):
            if hint.__name__ not in found:
                found[hint.__name__] = {}
                found[hint.__name__] = {name: describe(part) for name, part in field_types(hint).items()}
            return hint.__name__
        if get_origin(hint) is np.ndarray:
            return f"array of {np.dtype(get_args(get_args(hint)[1])[0]).kind}"
        parts = [describe(part) for part in get_args(hint)]
        if get_origin(hint) is None:
            return getattr(hint, "__name__", "...")
        name = get_origin(hint).__name__
        return " | ".join(parts) if name.startswith("Union") else f"{name}[{', '.join(parts)}]"

    return {"kinds": {saving.kind_of(kind): describe(saving.record_type(kind)) for kind in RESULTS}} | found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--summaries", action="store_true")
    if not parser.parse_args().summaries:
        folder = FOLDER / f"v{saving.VERSION}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "fields.json").write_text(json.dumps(schema(), indent=1) + "\n")
        results = fit_all()
        for name, result in results.items():
            result.save(folder / f"{name}.model.json")
        expected = {name: predictions(result) for name, result in results.items()}
        (folder / "predictions.json").write_text(json.dumps(expected, indent=1) + "\n")
    for path in FOLDER.glob("v*/*.model.json"):
        summary = path.with_name(path.name.replace("model.json", "summary.txt"))
        summary.write_text(f"{mmstats.load(path).summary()}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
