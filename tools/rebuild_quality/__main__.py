"""The command line: `python -m tools.rebuild_quality [SCANS ...] --out FOLDER`."""

import argparse
import sys
from pathlib import Path

from scantrial import InputError
from tools.rebuild_quality.build import rebuild_quality

parser = argparse.ArgumentParser(
    prog="python -m tools.rebuild_quality",
    description="Train a quality model from scratch, on simulated noise and motion.",
)
parser.add_argument("scans", nargs="*", type=Path, help="Clean scans to learn from too.")
parser.add_argument("--out", type=Path, required=True, help="The model's folder.")
parser.add_argument("--effort", type=float, default=1, help="Scales the examples and the steps.")
parser.add_argument("--seed", type=int, default=0, help="Decides the examples and the weights.")
parser.add_argument("--force", action="store_true", help="Replace a model that is in the folder.")
arguments = parser.parse_args()
try:
    model = rebuild_quality(**vars(arguments), progress=True)
except InputError as error:
    sys.exit(f"Error: {error}")
print(f"{model.card.basis}\nWrote {arguments.out}.")
