"""Data and results that make.R wrote."""

import json
from pathlib import Path

import pandas as pd

DATA = pd.read_csv(Path(__file__).with_name("data.csv"))
EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())


def text(result):
    return " ".join(str(result.summary()).split())
