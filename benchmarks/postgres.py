"""Run the SQL of every kind of term and model, and of random formulas, on a real PostgreSQL.

python -m benchmarks.postgres [--random N]

It starts its own server on loopback, in a temporary folder, and needs Debian's postgresql.
"""

import argparse
import io
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.markdown import print_table
from tests.scoring.sql_cases import MODELS, NEW, TERMS, fitted

TYPES = {"f": "double precision", "i": "bigint", "b": "boolean", "O": "text"}


@contextmanager
def server():
    """Yields a function that runs SQL, and gives its last result as a frame."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    # The server refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        if user:
            shutil.chown(folder, user)

        def run(*command, text=None):
            done = subprocess.run(
                [programs / command[0], *command[1:]],
                input=text,
                text=True,
                user=user,
                cwd=folder,
                capture_output=True,
                check=False,
            )
            if done.returncode:
                raise RuntimeError(done.stderr[:500])
            return done.stdout

        def query(sql):
            found = run(
                "psql",
                "-h",
                "127.0.0.1",
                "-p",
                str(port),
                "-d",
                "postgres",
                "-q",
                "--csv",
                "-v",
                "ON_ERROR_STOP=1",
                text=sql,
            )
            return pd.read_csv(io.StringIO(found), float_precision="round_trip") if found else None

        run("initdb", "-D", "data", "-A", "trust", "-E", "UTF8", "--no-locale")
        run(
            "pg_ctl",
            "-D",
            "data",
            "-l",
            "log",
            "-w",
            "-o",
            f"-h 127.0.0.1 -p {port} -k '' -c jit=off",
            "start",
        )
        try:
            yield query
        finally:
            run("pg_ctl", "-D", "data", "-m", "fast", "stop")


def load(query):
    columns = ", ".join(
        '"{}" {}'.format(name.replace('"', '""'), TYPES[NEW[name].dtype.kind]) for name in NEW
    )
    rows = NEW.to_csv(index=False, header=False, na_rep="NULL")
    query(f"CREATE TABLE loans ({columns});\nCOPY loans FROM STDIN (FORMAT csv, NULL 'NULL');\n{rows}\\.\n")


def compared(query, cases):
    """The number of queries, those whose NULLs are not predict's NaNs, and the largest error."""
    errors, others = [], 0
    for terms, model, unseen in cases:
        if (result := fitted(terms, model)) is not None:
            found = query(result.to_sql("loans", "postgres", unseen=unseen)).prediction
            expected = result.predict(NEW, unseen)
            errors.append(((found - expected).abs() / np.maximum(expected.abs(), 1)).max())
            others += not found.isna().equals(expected.isna())
    return str(len(errors)), str(others), f"{max(errors):.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=200)
    rng, both = np.random.default_rng(0), ("nan", "pooled")
    kinds = {
        "Each kind of term": [
            ([term], ("y", {"select": False}), unseen) for term in TERMS for unseen in both
        ],
        "Each kind of model": [(["f", "s(u)"], model, unseen) for model in MODELS for unseen in both],
        "Random formulas": [
            (rng.choice(TERMS, 3, replace=False).tolist(), MODELS[rng.integers(len(MODELS))], both[run % 2])
            for run in range(parser.parse_args().random)
        ],
    }
    with server() as query:
        load(query)
        title = "PostgreSQL " + str(query("SHOW server_version").iloc[0, 0]).split()[0]
        print_table(
            [title, "Queries", "With other NULLs", "Largest error"],
            ([name, *compared(query, cases)] for name, cases in kinds.items()),
        )


if __name__ == "__main__":
    main()
