"""The saved models that every later release must open, and the command that writes them.

``python -m tests.saved_models`` refits those of the present format version.
With ``--summaries`` it keeps every model and its predictions, and renews only the summaries' wording.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import get_args, get_origin, get_type_hints

import numpy as np

import mmstats
from mmstats.options import Options
from mmstats.saving.document import VERSION
from mmstats.saving.serialiser import saved_keys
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
    """Every key of the inference section with its type, by its path in the file."""

    def paths(hint, path):
        if dataclasses.is_dataclass(hint) and hint is not Options:
            hints = get_type_hints(hint)
            for name, key in sorted(saved_keys(hint).items(), key=lambda item: item[1]):
                yield from paths(hints[name], f"{path}.{key}") if name != "scoring" else ()
        elif get_origin(hint) is np.ndarray:
            yield f"{path}: array of {np.dtype(get_args(get_args(hint)[1])[0]).kind}"
        elif parts := [part for part in get_args(hint) if part not in (Ellipsis, type(None))]:
            for part in parts:
                yield from paths(part, path + "[]" * (get_origin(hint) is tuple))
        else:
            yield f"{path}: {hint.__name__}"

    kinds = (mmstats.ModelResult, mmstats.MultilevelResult, mmstats.MixtureResult)
    return [line for kind in kinds for line in paths(kind.record_type, kind.kind)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--summaries", action="store_true")
    if not parser.parse_args().summaries:
        folder = FOLDER / f"v{VERSION}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "schema.txt").write_text("\n".join(schema()) + "\n")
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
