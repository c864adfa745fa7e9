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
    """Add eight levels of noise 3 dB apart, each offset at random from the shipped ruler's."""
    model = QualityModel.load()
    scorers, levels = {"network": model.score} | HEURISTICS, np.array(model.ruler.snr_db)
    rulers = {
        name: np.mean([score(model.ruler.images(SHIPPED / RULER, n)) for n in range(4)], axis=0)
        for name, score in scorers.items()
    }
    for kind in scans.PATTERNS:
        rng, true_snr_db, verdicts = np.random.default_rng(0), [], []
        scores_by_name = {name: [] for name in scorers}
        for file in data.files(kind):
            for image in scans.two_slices(scans.load_volume(file)[0]):
                signal = scans.signal_of(image)
                added = signal * 10 ** (-(levels + rng.uniform(-1.5, 1.5)) / 20)
                versions = scans.with_noise(image, added[:, None, None], rng)
                true_snr_db.append(
                    20 * np.log10(signal / np.hypot(added, scans.source_noise_sd(image, kind)))
                )
                for name, score in scorers.items():
                    scores_by_name[name].append(score(torch.from_numpy(versions)).numpy())
                verdicts.append(_verdicts(model, image, versions))
        print(f"\n{kind}: {len(data.files(kind))} patients, {np.size(true_snr_db)} images")
        true_levels = _nearest(levels, np.array(true_snr_db))
        for name, scores in scores_by_name.items():
            rated_levels = _nearest(rulers[name], np.array(scores))
            errors = np.subtract(scores, true_snr_db)
            print(
                f"{name:13} falls {np.mean(np.diff(scores) > 0):.1%}, "
                f"pass or fail {np.mean((rated_levels >= 4) == (true_levels >= 4)):.1%}, "
                f"class error {np.abs(rated_levels - true_levels).mean():.2f}, "
                f"off by {errors.mean():+.2f} dB (SD {errors.std():.2f})"
            )
        plain, *altered = np.concatenate(verdicts, axis=1)
        for name, outcomes in zip(("x 1e-6", "x 1e6", "zeroed"), altered, strict=True):
            rank_changes, shifts_db = np.abs(outcomes - plain).T
            print(
                f"{name}: {np.count_nonzero(rank_changes)} verdicts change; "
                f"scores move {np.median(shifts_db):.3f} dB, at most {shifts_db.max():.3f}"
            )


def _nearest(levels, values):
    return np.abs(values[..., None] - levels).argmin(axis=-1)


def _verdicts(model, image, versions):
    """Return (4, versions, 2) ranks and scores: unchanged, scaled both ways, and with no air."""
    body = ndimage.binary_fill_holes(
        ndimage.uniform_filter(image, 3) > 0.2 * scans.signal_of(image)
    )
    limits = [model.ruler.min_score(model.ruler.pass_level + step) for step in (-1, 1)]
    scores = [
        model.score(torch.from_numpy(images)).numpy()
        for images in (versions, 1e-6 * versions, 1e6 * versions, np.where(body, versions, 0))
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
                    f"{name} {scan.score:.1f} (motion {scan.motion:.2f}, {scan.verdict});"
                    for name, scan in {"3 T": high, "55 mT": low, "its k-space": raw}.items()
                ),
                f"least gap of a slice {min(gaps):.1f}",
            )
