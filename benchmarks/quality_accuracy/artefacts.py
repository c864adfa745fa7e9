"""How often the gate stops and names simulated artefacts, and passes real scans without them."""

from collections import Counter, defaultdict

import numpy as np

from benchmarks.quality_accuracy import scans
from benchmarks.quality_accuracy import simulated_artefacts as simulated
from scantrial import QualityModel, Scan, read_scan

# Each simulation, and the reasons that name it. Skipped lines are a ghost of full strength.
SIMULATIONS = {
    simulated.spike: {"spike"},
    simulated.spike_in_one_slice: {"spike"},
    simulated.zipper: {"zipper"},
    simulated.nyquist_ghost: {"ghost"},
    simulated.periodic_ghost: {"ghost"},
    simulated.skipped_lines: {"fold-over", "ghost", "aliasing"},
    simulated.random_lines: {"aliasing"},
    simulated.few_lines: {"resolution"},
    simulated.blur: {"resolution"},
    simulated.small_field_of_view: {"fold-over"},
    simulated.mostly_blank: {"blank slices"},
    simulated.one_blank_slice: {"blank slices"},
    simulated.raw_central_spike: {"spike"},
    simulated.raw_random_lines: {"aliasing"},
    simulated.raw_clean: {None},
}
COHORTS = scans.PATTERNS | {"EMIDEC": "emidec_lge/images/*.nii.gz"}
OTHER_TUNING = [
    "ms_flair/patient07_flair*",
    "ulf_paired/fig6a_*",
    "raw_kspace/twixtools_gre.dat",
    "dicom/classic_ge_cine",
]
OTHER_TEST = [
    "ms_flair/patient[12]?_flair*",
    "ulf_paired/fig6b_*",
    "ulf_paired/fig7?_*",
    "raw_kspace/se_t1_sag_data.mat",
    "dicom/enhanced_siemens_xa10/6_1.dcm",
    "acdc_ed_es/original_layout/*/*_4d.nii.gz",
]
_MAX_SLICES = 6


def against_simulated(data):
    """Judge each whole scan as it is, and then up to six of its slices with each artefact."""
    model, rng = QualityModel.load(), np.random.default_rng(0)
    clean_verdicts, counts = defaultdict(Counter), defaultdict(lambda: defaultdict(Counter))
    for kind, file, source in _load_sources(data):
        clean = model.assess(source)
        for group in ("all", kind):
            clean_verdicts[group][clean.verdict] += 1
        if clean.verdict != "pass":
            print(f"{file.name} as it is: {clean.verdict} ({clean.reason})")
        volume = source.image()[:, 0, 0] if isinstance(source, Scan) else source
        volume = _some_slices(np.delete(volume, clean.left_out, axis=0))
        for simulate, reasons in SIMULATIONS.items():
            if reasons == {"blank slices"} and len(volume) < 3:
                continue
            axes = (0, 1, 2) if rng.random() < 0.5 else (0, 2, 1)
            corrupted = simulate(volume.transpose(axes), rng)
            is_raw = isinstance(corrupted, Scan)  # whose lines always run down the image
            assessment = model.assess(corrupted if is_raw else corrupted.transpose(axes))
            for group in ("all", "across" if axes[1] == 1 else "down", kind):
                counts[simulate.__name__][group].update(
                    scans=1, failed=assessment.verdict == "fail", named=assessment.reason in reasons
                )
    for group, verdicts in clean_verdicts.items():
        print(f"As they are, {group}: {dict(verdicts)}")
    print("Scans that fail, that are named rightly, and in all:")
    for name, groups in counts.items():
        cells = (
            f"{group} {count['failed']:d} {count['named']:d} {count['scans']}"
            for group, count in sorted(groups.items(), key=lambda item: item[0].lower())
        )
        print(f"{name:20}", "; ".join(cells))


def _load_sources(data):
    for kind, pattern in COHORTS.items():
        for file in data.matching(pattern):
            yield kind, file, scans.load_volume(file)[0]
    for pattern in OTHER_TUNING if data.tuning else OTHER_TEST:
        for file in sorted(data.folder.glob(pattern)):
            yield "other", file, read_scan(file)


def _some_slices(volume):
    return volume[:: -(-len(volume) // _MAX_SLICES)]
