"""`python -m benchmarks.quality_accuracy CHECK DATA [--tuning]` prints one check's figures."""

import argparse
from pathlib import Path

from benchmarks.quality_accuracy import (
    artefacts,
    calibration,
    masks,
    motion,
    noise,
    regularisation,
    short_scans,
)
from benchmarks.quality_accuracy.scans import PublicScans

CHECKS = {
    "noise": noise.against_true_snr,
    "low-field": noise.low_field,
    "motion": motion.against_torchio,
    "artefacts": artefacts.against_simulated,
    "short-scans": short_scans.through_the_server,
    "masks": masks.lesion_volumes,
    "calibration": calibration.sweep,
    "regularisation": regularisation.against_fixed_weights,
}

parser = argparse.ArgumentParser(description="Measure the quality gate on public scans.")
parser.add_argument("check", choices=CHECKS)
parser.add_argument("data", type=Path, help="the folder of the public data sets")
parser.add_argument("--tuning", action="store_true", help="use the patients set aside for design")
arguments = parser.parse_args()
CHECKS[arguments.check](PublicScans(arguments.data, arguments.tuning))
