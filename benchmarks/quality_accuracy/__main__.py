"""`python -m benchmarks.quality_accuracy CHECK DATA [--tuning]`"""

import argparse
from pathlib import Path

from benchmarks.quality_accuracy import calibration, motion, noise, regularisation
from benchmarks.quality_accuracy.scans import Data

CHECKS = {
    "noise": noise.against_true_snr,
    "low-field": noise.low_field,
    "motion": motion.against_torchio,
    "calibration": calibration.sweep,
    "regularisation": regularisation.against_fixed_weights,
}

parser = argparse.ArgumentParser(description="Measure the quality gate on public scans.")
parser.add_argument("check", choices=CHECKS)
parser.add_argument("data", type=Path, help="holds lgg_flair, acdc_ed_es and ulf_paired")
parser.add_argument("--tuning", action="store_true", help="use the patients kept for design")
arguments = parser.parse_args()
CHECKS[arguments.check](Data(arguments.data, arguments.tuning))
