"""Fit Parquet files that do not fit in the workers' memory: python -m benchmarks.dask_scale FOLDER.

The files are written to a temporary folder inside FOLDER, and deleted afterwards. The default of 20,000,000
rows and 20 features needs 3.5 GB there. Time is compared with a plain pass, which reads the same files on the
same workers and sums each column.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from scipy.special import expit

import mmstats
from benchmarks.markdown import print_table
from mmstats.engine.dask_rows import Scheduler

FEATURES, GROUPS, MODELS = 20, 50, 3
NAMES = [f"x{number}" for number in range(FEATURES)]
FORMULA = "y ~ " + " + ".join(NAMES)
# Half of the features do nothing, and the models differ in the first slope alone.
SLOPES = np.tile(np.append(np.linspace(0.5, 0.05, FEATURES // 2), np.zeros(FEATURES // 2)), (MODELS, 1))
SLOPES[:, 0] = np.linspace(-0.5, 0.5, MODELS)
# As docs/other-tools.md advises. It serves the plain pass too.
ALLOCATOR = {
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**27,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
}


def write_files(folder, rows, rows_per_file):
    for number, start in enumerate(range(0, rows, rows_per_file)):
        rng, size = np.random.default_rng(number), min(rows_per_file, rows - start)
        x, group = rng.normal(size=(size, FEATURES)), rng.integers(0, GROUPS, size)
        y = rng.random(size) < expit(np.vecdot(x, SLOPES[group % MODELS]))
        frame = pd.DataFrame(x, columns=NAMES).assign(group=group, y=y.astype(np.int8))
        frame.to_parquet(Path(folder) / f"part.{number}.parquet", use_dictionary=False)


def local_cluster(memory="1GB"):
    """Two worker processes of one thread each, which listen on this machine alone."""
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=memory,
        host="127.0.0.1",
        dashboard_address=None,
        # Without a dashboard the scheduler still answers health checks, by default on a fixed port.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


def peak_bytes():
    """The most memory that this process has held so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def timed(client, work):
    """Seconds on the clock, on the workers' processors, and on this process's, which holds the scheduler."""

    def now():
        return np.array(
            [time.perf_counter(), sum(client.run(time.process_time).values()), time.process_time()]
        )

    start = now()
    value = work()
    return now() - start, value


def measure(client, folder):
    """A row for each fit, with the results. A plain pass is timed just before and just after each."""
    frame = dd.read_parquet(folder)
    workers = set(client.run(os.getpid).values())

    def plain():
        return timed(client, lambda: frame.sum().compute())[0]

    def fit(groups):
        result = mmstats.fit(FORMULA, frame, groups)
        str(result.summary())
        return result

    # The workers import what they need before anything is timed.
    frame.partitions[:2].sum().compute()
    client.run(lambda: mmstats.fit.__name__)
    table, results = [], []
    for name, groups in (("one model", None), (f"{GROUPS} groups", "group")):
        before = plain()
        with mock.patch.object(Scheduler, "compute", autospec=True, side_effect=Scheduler.compute) as passes:
            seconds, result = timed(client, lambda groups=groups: fit(groups))
        results.append(result)
        table.append(
            {
                "Fit": name,
                "Passes": passes.call_count,
                "Seconds": f"{seconds[0]:.0f}",
                "÷ a plain pass": f"{2 * seconds[0] / (before + plain())[0]:.1f}",
                "Workers' processor seconds": f"{seconds[1]:.0f}",
                "Scheduler's and client's": f"{seconds[2]:.1f}",
                "Worker's peak, MB": f"{max(client.run(peak_bytes).values()) / 1e6:.0f}",
                "Client's peak, MB": f"{peak_bytes() / 1e6:.0f}",
                "Workers lost": len(workers - set(client.run(os.getpid).values())),
            }
        )
    return table, results


def largest_error(result):
    """The largest gap between a group's slopes and the true ones."""
    slopes = result.params.loc[NAMES, result.assignment].to_numpy().T
    return np.abs(slopes - SLOPES[result.assignment.index % MODELS]).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--rows-per-file", type=int, default=100_000)
    parser.add_argument("--memory", default="1GB", help="each worker's limit")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        write_files(folder, given.rows, given.rows_per_file)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        with dask.config.set(ALLOCATOR), local_cluster(given.memory) as cluster, Client(cluster) as client:
            table, (_, grouped) = measure(client, folder)
    print(f"{given.rows:,} rows × {FEATURES} features, {size / 1e9:.1f} GB, two workers of {given.memory}")
    print_table(list(table[0]), (row.values() for row in table))
    print(
        f"\nModels found: {grouped.n_models} of {MODELS}. Largest error of a slope: "
        f"{largest_error(grouped):.4f}."
    )


if __name__ == "__main__":
    main()
