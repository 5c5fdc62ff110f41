"""The command line, each run in a new process, beside a script that does the same with pandas."""

import subprocess
import sys
import tempfile
import time

from benchmarks.speed.tools import simulate

# A child of this process would start with this one's peak memory, so a small process stands between them.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == 'darwin' "
    "else 1e3))"
)
_SCRIPT = "import mmstats, pandas as pd; rows = pd.read_csv({file!r}); model = {model}; {work}"


def run(*arguments):
    """The least seconds of three runs, and the peak memory in MB."""
    found = []
    for _ in range(3):
        start = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-S", "-c", _MEASURE, sys.executable, *arguments])
        found.append((time.perf_counter() - start, float(peak)))
    return min(found)


def row(name, ours, against, code):
    (time, peak), (theirs, their_peak) = run(*ours), run("-c", code)
    return name, f"{time:.2f}", against, f"{time / theirs:.2f}", f"{peak:.0f}", f"{their_peak:.0f}"


def commands():
    command = ["-m", "mmstats"]
    yield row("`mmstats --help`", [*command, "--help"], "importing pandas", "import pandas")
    for code in ("import mmstats", "from mmstats import fit"):
        yield row(f"`{code}`", ["-c", code], "importing pandas", "import pandas")
    with tempfile.TemporaryDirectory() as folder:
        file, model, out = (f"{folder}/{name}" for name in ("rows.csv", "model.json", "out.csv"))
        for rows in (2000, 1_000_000):
            data, formula = simulate(rows, 10, 20, 3)
            data.round(4).to_csv(file, index=False)
            fit, load = f"mmstats.fit({formula!r}, rows, 'g')", f"mmstats.load({model!r})"
            for name, arguments, source, work in (
                (
                    "fit",
                    [formula, file, "--groups", "g", "--save", model],
                    fit,
                    f"print(model.summary()); model.save({model!r})",
                ),
                (
                    "predict",
                    [model, file, "-o", out],
                    load,
                    f"rows.assign(p=model.predict(rows)).to_csv({out!r}, index=False)",
                ),
                ("evaluate", [model, file], load, "print(model.evaluate(rows).summary())"),
            ):
                code = _SCRIPT.format(file=file, model=source, work=work)
                yield row(
                    f"`mmstats {name}`, {rows:,} rows", [*command, name, *arguments], "the script", code
                )
