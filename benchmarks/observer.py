"""A whole trial's Hotelling d' beside the ideal observer's closed form.

    python -m benchmarks.observer OUT

The scans are flat tissue in white noise, with a Gaussian spot in every other slice. The ideal d' is
the norm of the spot, within the lines that an arm keeps, over the noise's SD.
"""

import sys
from pathlib import Path

import numpy as np

import scantrial
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels

LEVEL, NOISE_SD, SLICES, MATRIX = 100, 4, 40, 48
RADIUS = np.hypot(*(np.indices((MATRIX, MATRIX)) - MATRIX // 2))
SPOT = 4 * np.exp(-(RADIUS**2) / 4)


def spot_cohort(patients, out):
    has_spot = (np.arange(SLICES) % 2 == 0)[:, None, None]
    mask = (has_spot & (RADIUS < 2.1)).astype(np.int16)[:, None]
    shams = [(index, MATRIX // 2, MATRIX // 2, 1, 1) for index in range(1, SLICES, 2)]

    def entry(number):
        def load():
            noise = np.random.default_rng(number).normal(0, NOISE_SD, (SLICES, MATRIX, MATRIX))
            images = (LEVEL + noise + has_spot * SPOT).astype(complex)  # with no simulated phase
            return scantrial.Scan.from_image(images, np.diag([2, 2, 5, 1.0])), mask

        keys = {"slice_labels": {"lesion": SliceLabels()}, "boxes": lambda _: {"sham": shams}}
        return Entry(f"p{number}", f"p{number}", number, load, **keys)

    return build_cohort(Listing([entry(number) for number in range(patients)]), out)


def spot_study(line_counts):
    arms = {
        str(count): {"sampling": {"kind": "centre", "readouts": count}} for count in line_counts
    }
    keys = {"targets": ["lesion"], "reader": "hotelling", "test_share": 0.6}
    return scantrial.Study(reference=str(line_counts[0]), arms=arms, **keys)


def ideal_d_prime(line_count):
    power = np.abs(np.fft.fft2(SPOT, norm="ortho")) ** 2
    return np.sqrt(power[:, np.arange(line_count) - line_count // 2].sum()) / NOISE_SD


if __name__ == "__main__":
    out = Path(sys.argv[1])
    run = scantrial.run(
        spot_study([48, 17, 9]), spot_cohort(150, out / "cohort"), out / "run", jobs=1
    )
    for arm, result in run.results.detectability.items():
        print(f"{arm} lines: {result}, against {ideal_d_prime(int(arm)):.3f}")
