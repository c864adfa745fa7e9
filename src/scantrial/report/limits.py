"""What a run cannot show, worked out from its results."""

from collections.abc import Iterator

import numpy as np

from scantrial.base.errors import format_list
from scantrial.protocol.safety import SafetyLimits
from scantrial.report.results import ProtocolSummary, Results
from scantrial.report.scanners import describe_scanner
from scantrial.report.search import list_other_choices
from scantrial.report.wording import format_percent
from scantrial.stats.measures import SegmentationOutcome

_MIN_PATIENTS = 20  # With fewer, the intervals cannot be trusted.


def describe_limits(results: Results) -> list[str]:
    """Return the limits of a run, each in a sentence or two."""
    sentences = [
        *_describe_simulation(results),
        *_describe_scanners(results),
        *_describe_search(results),
        *_describe_image_quality(results),
        *_describe_measures(results),
        *_describe_binary_targets(results),
        *_describe_training(results),
        *_describe_cohort(results),
    ]
    return list(dict.fromkeys(sentences))


def _describe_simulation(results: Results) -> Iterator[str]:
    cohort, protocols, arms = results.cohort, results.protocols, results.study["arms"]
    if cohort.virtual_scans:
        yield "The patients are virtual. These figures say nothing about real disease."
    if cohort.simulated_scans:
        yield (
            f"K-space is simulated for {cohort.simulated_scans} of {cohort.scans} scans: it was "
            "made from images, with smooth random phase. Each line keeps the noise of its source."
        )
    yield "Short scans are simulated from full ones; none was acquired on a scanner."
    yield from _describe_sequences(results)
    if any(protocol.frames for protocol in protocols.values()):
        yield (
            "A cine's scan time is that of its frames one after another. Gating, breath-holds and "
            "changes from beat to beat are left out."
        )
    if any(isinstance(arm["contrast"], list) and len(arm["contrast"]) > 1 for arm in arms.values()):
        yield (
            "Every contrast is timed as if it had the same sequence. The pictures and the image "
            "quality are of the first contrast."
        )
    fitted_coils = [
        name
        for name, arm in arms.items()
        if arm["coils"] and "simulated" not in arm["coils"]["kind"]
    ]
    if fitted_coils:
        yield (
            f"The coils of {', '.join(fitted_coils)} are mixes fitted to each full scan. They "
            "stand for a scanner built with such coils, and could not be computed from the short "
            "scan."
        )
    if any(arm["lesion_contrast"] < 1 for arm in arms.values()):
        has_shams = results.study["sham_edits"]
        edits = "Slices without one got sham edits" if has_shams else "Only lesions were edited"
        yield f"Fading a lesion leaves its texture and the anatomy that it displaced. {edits}."


def _describe_sequences(results: Results) -> Iterator[str]:
    """Say what the forward model leaves out of each arm's sequence."""
    for arm, protocol in results.protocols.items():
        is_cartesian = arm in results.masks
        if protocol.signal_model:
            yield (
                "The sequences are simulated without flow, magnetisation transfer, eddy currents, "
                "B1 variation or movement during the scan, and fat saturation is taken to work "
                "everywhere."
            )
            if protocol.signal_model.air_cavities:
                yield "The sinuses and ears that disturb the field are generic, not each patient's."
            if protocol.scanner.safety.safe_axes == SafetyLimits().safe_axes:
                yield (
                    "Nerve stimulation is estimated for example hardware, and not for a real "
                    "gradient coil. Give the scanner a site_file before you rely on it."
                )
        elif not is_cartesian or protocol.sequence.echo_train > 1:
            yield (
                "Some arms sample the scans as they are, with no fat shift or decay from echo to "
                "echo, which flatters trajectories and echo trains. To simulate those, state a "
                "[sequence] for one contrast and frame."
            )
        if not (is_cartesian or protocol.imperfections):
            yield (
                "Gradient delays and a poor shim harm non-Cartesian trajectories more than "
                "Cartesian lines. State them under [imperfections]."
            )


def _describe_scanners(results: Results) -> Iterator[str]:
    """Say what the simulated scanners could not do, and where their contrast comes from."""
    noisier = [
        f"{format_percent(protocol.already_noisier)} under {arm}"
        for arm, protocol in results.protocols.items()
        if protocol.already_noisier
    ]
    if noisier:
        yield (
            "Some source scans already seem noisier than an arm would make them, so they got "
            f"little or no noise: {', '.join(noisier)}."
        )
    for arm, protocol in results.protocols.items():
        scanner = protocol.scanner
        name = describe_scanner(scanner, with_gradients=False) or "the simulated scanner"
        pixel_mm = min(np.divide(protocol.sequence.fov_mm or (0, 0), protocol.matrix))
        # A search sets its candidates' voxels itself, so they say nothing of the scanner.
        if (
            arm not in results.finalists
            and scanner.voxel_mm
            and pixel_mm > 1.1 * min(scanner.voxel_mm[:2])
        ):
            yield (
                f"The scans are coarser than {name} can image, so it is simulated and timed with "
                f"their {pixel_mm:.2g} mm pixels."
            )
        if scanner.simulates_low_field or protocol.signal_model:
            yield f"Contrast on {name} {_describe_contrast(protocol)}."


def _describe_search(results: Results) -> Iterator[str]:
    if not results.finalists:
        return
    yield (
        "The search ranks protocols by what one trained network finds, on few validation patients. "
        "A protocol that it passed over may be as good, and a radiologist may rank them otherwise."
    )
    if varied := [arm for arm in results.finalists if list_other_choices(results, arm)]:
        yield (
            f"For {format_list(varied)}, some folds chose another protocol than the saved one. "
            "Each fold searched on its own patients, so the verdict is about that procedure, and "
            "the saved protocol itself was not tested on every patient."
        )
    if better := [arm for arm in results.finalists if _beats_reference(results, arm)]:
        yield (
            f"The reader did better on {format_list(better)} than on the reference. It may be "
            "too weak to use the reference's detail, and the search chose what suits it. Train "
            "longer or on more patients before you rely on this."
        )
    if results.swept_arms:
        yield (
            "A sweep changes one property of the scanner at a time. A scanner that is weaker in "
            "several was not tested."
        )


def _beats_reference(results: Results, arm: str) -> bool:
    intervals = (outcome.difference_ci for outcome in results.findings.get(arm, {}).values())
    return any(interval and interval[0] > 0 for interval in intervals)


def _describe_contrast(protocol: ProtocolSummary) -> str:
    if protocol.contrast == "source":
        return "is that of the source scans, which flatters it if its real contrast is lower"
    if protocol.contrast == "curve":
        origin = protocol.scanner.contrast_from or "the study"
        return f"is one curve of intensity, from {origin}. Other lesions may differ"
    if protocol.contrast == "scaled":
        return (
            "is the source scans', scaled for each tissue by the change of sequence. Tissues are "
            "told apart by brightness alone, since the scans have no tissue maps"
        )
    if protocol.signal_model:
        return "comes from tissue maps and relaxation times, of which the lesions' are assumed"
    return (
        "comes from relaxation times. A tissue without them, such as a lesion, keeps its "
        "brightness relative to white matter, so try several values of lesion_contrast"
    )


def _describe_image_quality(results: Results) -> Iterator[str]:
    if not results.images:
        return
    yield (
        "Image quality is similarity to the full scan, its noise included. A higher PSNR does not "
        "show that a lesion is easier to find."
    )
    if not any(p.snr or p.scanner.empirical or p.signal_model for p in results.protocols.values()):
        yield "No noise was added, which flatters short scans. Set scanner.snr."


def _describe_measures(results: Results) -> Iterator[str]:
    for outcomes in results.measures.values():
        if isinstance(outcomes[results.reference], SegmentationOutcome):
            yield (
                "Dice counts only the scans that have the structure, so it ignores false alarms in "
                "the others."
            )
        if outcomes[results.reference].patients < _MIN_PATIENTS:
            yield f"Fewer than {_MIN_PATIENTS} test patients make the intervals unreliable."


def _describe_binary_targets(results: Results) -> Iterator[str]:
    scores_slices = any(arm["pooling"] != "volumes" for arm in results.study["arms"].values())
    for target, facts in results.cohort.targets.items():
        outcome = results.findings[results.reference][target]
        class_sizes = [facts.affected_patients, outcome.patients]
        if facts.level == "patient":
            class_sizes.append(facts.clear_patients)
            if scores_slices:
                yield (
                    f"Only patients have a label for {target}, so its slices' scores were never "
                    "checked. They are a guide to where it lies, and are not calibrated."
                )
        elif not facts.clear_patients:
            yield (
                f"Every test patient has {target} somewhere. The trial measures finding the "
                "slices, and says nothing of specificity per patient."
            )
        if outcome.small_lesions and not facts.small_only_patients:
            yield (
                f"No test patient has only lesions under {results.small_lesion_mm2:g} mm². The "
                "small lesions here are small cross-sections in patients with larger ones."
            )
        if min(class_sizes) < _MIN_PATIENTS:
            yield (
                f"Fewer than {_MIN_PATIENTS} test patients have one of the classes of {target}. "
                "With so few, the intervals are too narrow."
            )


def _describe_training(results: Results) -> Iterator[str]:
    if results.is_evaluation:
        yield (
            "A scan that the models were trained on is refused, but another scan of the same "
            "patient may not be recognised. Check that nobody is in both cohorts."
        )
    readers = {(arm["reader"] or {}).get("kind") for arm in results.study["arms"].values()}
    if "external" in readers:
        yield (
            "An external reader is taken as it is: its probabilities are not calibrated, and no "
            "threshold is chosen for it. Nobody checked that it was trained on other patients."
        )
    if results.study["repeats"] == 1 and not readers <= {"external", "hotelling"}:
        yield (
            "Each model was trained with one seed, so the intervals count only the choice of "
            "patients. The verdicts also allow for an assumed variation between seeds. Set repeats "
            "to measure it."
        )


def _describe_cohort(results: Results) -> Iterator[str]:
    cohort = results.cohort
    if cohort.resampled_scans:
        rows, columns = cohort.matrix
        yield (
            f"{cohort.resampled_scans} scans had another matrix, and were cropped or padded in "
            f"k-space to {rows} x {columns}."
        )
    if cohort.unused_scans:
        yield f"{cohort.unused_scans} scans had no known label, or were left out by the study."
    if cohort.skipped_on_import:
        yield f"The import skipped {cohort.skipped_on_import} items; scantrial inspect lists them."
    if "fastmri-prostate" in cohort.formats:
        yield "The prostate scans' lines are GRAPPA estimates, averaged as in the full scan."
    yield from cohort.notes
