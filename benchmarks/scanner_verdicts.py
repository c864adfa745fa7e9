"""How well `scanner fit` tells true pairs from mismatched ones, by its check of anatomy alone.

Run `python -m benchmarks.scanner_verdicts DATA`, where that folder holds `ulf_paired` and
`lgg_flair`. The limits were chosen on the FLAIR pairs of the first and on virtual patients.
"""

import sys
import tempfile
from collections import Counter
from itertools import permutations
from pathlib import Path

import scantrial
from scantrial.scanner_fit.pairs import PairFiles, read_pair
from scantrial.scanner_fit.verdicts import judge_pair

GLIOMA_PATIENTS = slice(8, 14)  # The first eight served to mend the registration.


def judge(high: Path, low: Path) -> str:
    try:
        pair = read_pair(PairFiles("pair", 2, "patient", high, low, mask=None))
    except scantrial.InputError:
        return "refused"
    return judge_pair(2, pair.detail_match, pair.mirror_match, 0, "empirical").verdict


def report(name: str, highs: list[Path], lows: list[Path], swaps: list[tuple[int, ...]]) -> None:
    print(f"{name}, true pairs:", dict(Counter(map(judge, highs, lows))), flush=True)
    print(f"{name}, mismatched:", dict(Counter(judge(highs[a], lows[b]) for a, b in swaps)))


def main(data: Path) -> None:
    highs, lows = (sorted(data.glob(f"ulf_paired/*_{field}_t2.nii.gz")) for field in ("3T", "55mT"))
    report("Real T2 at 55 mT", highs, lows, list(permutations(range(len(highs)), 2)))

    highs = sorted(data.glob("lgg_flair/*_flair.nii.gz"))[GLIOMA_PATIENTS]
    with tempfile.TemporaryDirectory() as folder:
        lows = [Path(folder, high.name) for high in highs]
        for high, low in zip(highs, lows, strict=True):
            scantrial.simulate(high, "64mT", low)
        swaps = [(index, index - 1) for index in range(len(highs))]
        report("Glioma volumes, simulated at 64 mT", highs, lows, swaps)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
