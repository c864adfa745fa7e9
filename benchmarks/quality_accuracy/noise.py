"""The noise score against the true SNR, and on real low-field scans."""

import numpy as np
import pandas as pd
import torch
from scipy import ndimage

from benchmarks.quality_accuracy import scans
from scantrial import read_scan
from scantrial.quality.heuristics import HEURISTICS
from scantrial.quality.model import RULER, SHIPPED, QualityModel


def against_true_snr(data):
    """Eight levels of added noise 3 dB apart, offset at random from those of the shipped ruler."""
    model = QualityModel.load()
    scorers, levels = {"network": model.score} | HEURISTICS, np.array(model.ruler.snr_db)
    rulers = {
        name: np.mean([score(model.ruler.images(SHIPPED / RULER, n)) for n in range(4)], axis=0)
        for name, score in scorers.items()
    }
    for kind in scans.PATTERNS:
        rng, truth, verdicts = np.random.default_rng(0), [], []
        found = {name: [] for name in scorers}
        for file in data.files(kind):
            for image in scans.two_slices(scans.volume_of(file)[0]):
                signal = scans.signal_of(image)
                added = signal * 10 ** (-(levels + rng.uniform(-1.5, 1.5)) / 20)
                versions = scans.with_noise(image, added[:, None, None], rng)
                truth.append(20 * np.log10(signal / np.hypot(added, scans.own_noise(image, kind))))
                for name, score in scorers.items():
                    found[name].append(score(torch.from_numpy(versions)).numpy())
                verdicts.append(_verdicts(model, image, versions))
        print(f"\n{kind}: {len(data.files(kind))} patients, {np.size(truth)} images")
        true_levels = _nearest(levels, np.array(truth))
        for name, scores in found.items():
            given, errors = _nearest(rulers[name], np.array(scores)), np.subtract(scores, truth)
            print(
                f"{name:13} falls {np.mean(np.diff(scores) > 0):.1%}, "
                f"pass or fail {np.mean((given >= 4) == (true_levels >= 4)):.1%}, "
                f"class error {np.abs(given - true_levels).mean():.2f}, "
                f"off by {errors.mean():+.2f} dB (SD {errors.std():.2f})"
            )
        plain, *altered = np.concatenate(verdicts, axis=1)
        for name, own in zip(("x 1e-6", "x 1e6", "zeroed"), altered, strict=True):
            changed, moved = (np.abs(own - plain).T[part] for part in (0, 1))
            print(
                f"{name}: {np.count_nonzero(changed)} verdicts change; "
                f"scores move {np.median(moved):.3f} dB, at most {moved.max():.3f}"
            )


def _nearest(levels, values):
    return np.abs(values[..., None] - levels).argmin(axis=-1)


def _verdicts(model, image, versions):
    """(4, versions, 2) ranks and scores: as they are, scaled both ways, and with the air zeroed."""
    body = ndimage.binary_fill_holes(
        ndimage.uniform_filter(image, 3) > 0.2 * scans.signal_of(image)
    )
    limits = [model.ruler.min_score(model.ruler.pass_level + step) for step in (-1, 1)]
    scores = [
        model.score(torch.from_numpy(versions * factor)).numpy() for factor in (1, 1e-6, 1e6, body)
    ]
    return np.stack([np.digitize(scores, limits), scores], axis=-1)


def low_field(data):
    model, folder = QualityModel.load(), data.folder / "ulf_paired"
    for table in sorted(folder.glob("pairs_*.csv")):
        for _, (patient, *files) in pd.read_csv(table).iterrows():
            high, low, raw = (model.assess(read_scan(folder / file)) for file in files)
            gaps = [a.score - b.score for a, b in zip(high.slices, low.slices, strict=True)]
            print(
                f"{patient} {table.stem[6:]:5}",
                *(
                    f"{name} {own.score:.1f} (motion {own.motion:.2f}, {own.verdict});"
                    for name, own in {"3 T": high, "55 mT": low, "its k-space": raw}.items()
                ),
                f"least gap of a slice {min(gaps):.1f}",
            )
