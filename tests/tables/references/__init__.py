"""Simulated rows, and what R makes of them. make.R writes both."""

import json
from pathlib import Path

import pandas as pd

FOLDER = Path(__file__).parent
DATA, R = pd.read_csv(FOLDER / "data.csv"), json.loads((FOLDER / "expected.json").read_text())
