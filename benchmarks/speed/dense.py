"""Logistic fits of numbers, with and without groups, from the data frame to the summary."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import patsy
import statsmodels.api as sm

import mmstats
from benchmarks.real_sets import real_sets
from benchmarks.speed.tools import analyse, in_turns, on_one_thread, one_glm, peak_bytes, seconds, simulate

KINDS = {"identical": 0, "of 3 kinds": 3, "all different": None}


def large(rows=1_000_000, columns=30):
    """statsmodels is fastest on one thread."""
    cases = {f"One model, {how} conditioned": (columns, 1, 0, how) for how in ("well", "badly")}
    cases["One model, with three text columns"] = (columns - 9, 1, 0, "well", True)
    cases |= {f"50 groups, {name}": (columns, 50, kinds) for name, kinds in KINDS.items()}
    cases["50 groups, of 3 kinds, badly conditioned"] = (columns, 50, 3, "badly")
    for name, case in cases.items():
        data, formula = simulate(rows, *case)
        work = partial(analyse, formula, data, "g" if case[1] > 1 else None)
        alone, ours = in_turns(partial(on_one_thread, work, control={"threads": 1}), work)
        peer = seconds(partial(on_one_thread, one_glm, formula, data), 1)
        yield (
            name,
            getattr(work(), "n_models", 1),
            f"{ours:.2f}",
            f"{ours / peer:.3f}",
            f"{alone / peer:.3f}",
            f"{alone / ours:.2f}",
        )


def glm_loop(data):
    """The quickest plain loop: arrays, with no formula to parse for each group."""
    x, y = sm.add_constant(data.filter(like="x").to_numpy()), data["y"].to_numpy()
    for rows in data.groupby("g").indices.values():
        sm.GLM(y[rows], x[rows], family=sm.families.Binomial()).fit()


def many():
    for conditioning in ("well", "badly"):
        for name, kinds in KINDS.items():
            data, formula = simulate(400_000, 10, 2000, kinds, conditioning)
            work = partial(analyse, formula, data, "g")
            ours, peer = seconds(work, 4), seconds(partial(glm_loop, data), 4)
            loop = seconds(lambda: [one_glm(formula, rows) for _, rows in data.groupby("g")], 1)  # noqa: B023
            yield (
                f"{name}, {conditioning} conditioned",
                work().n_models,
                f"{ours:.2f}",
                f"{ours / loop:.3f}",
                f"{ours / peer:.2f}",
            )


def small():
    for conditioning in ("well", "badly"):
        for name, kinds in KINDS.items():
            data, formula = simulate(2400, 5, 20, kinds, conditioning)
            work = partial(analyse, formula, data, "g")
            ours, peer = seconds(work, 20), seconds(partial(one_glm, formula, data), 20)
            yield (
                f"{name}, {conditioning} conditioned",
                work().n_models,
                f"{1000 * ours:.0f}",
                f"{ours / peer:.1f}",
            )


def r_seconds(real):
    """The R peers get the design matrix ready-made and standardised."""
    y, x = patsy.dmatrices(real.formula, real.data, return_type="dataframe")
    x = x.iloc[:, 1:].set_axis([f"x{j}" for j in range(1, x.shape[1])], axis=1)
    offset = np.log(real.data[real.exposure]) if real.exposure else 0
    groups = "g" + real.data[real.groups].astype(str)
    table = ((x - x.mean()) / x.std()).assign(y=y.iloc[:, 0], g=groups, off=offset)
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder) / "rows.csv", index=False)
        command = ["Rscript", Path(__file__).parents[1] / "peers.R", path, real.family]
        return map(float, subprocess.run(command, check=True, capture_output=True, text=True).stdout.split())


def real(folder):
    for found in real_sets(folder):
        if len(found.data) >= 30_000:
            one_thread = mmstats.Control(threads=1)
            ours = seconds(
                partial(analyse, found.formula, found.data, **found.options, control=one_thread), 5
            )
            yield found.name, f"{ours:.3f}", *(f"{peer / ours:.1f}" for peer in r_seconds(found))


def scaling(columns=30):
    for name, groups in (("One model", None), ("50 groups of 3 kinds", "g")):
        found = []
        for rows in (100_000, 1_000_000):
            data, formula = simulate(rows, columns, 50, 3)
            work = partial(analyse, formula, data, groups)
            found.append((seconds(work), peak_bytes(work)))
        growth = np.divide(found[1], found[0])
        yield name, f"{found[1][1] / (8 * rows * (columns + 1)):.2f}", *(f"{v:.1f}" for v in growth)
