"""What a run cannot tell its reader, worked out from its results."""

import numpy as np

from scantrial.report.results import Results
from scantrial.report.wording import percent
from scantrial.stats.measures import OutlineOutcome

FEW_PATIENTS = 20


def _about_scanners(results: Results) -> list[str]:
    """What the simulated scanners could not do, and where their contrast comes from."""
    found = []
    for own in results.protocols.values():
        if own.already_noisier:
            found.append(
                f"About {percent(own.already_noisier)} of the scans seem noisier already than an "
                f"SNR of {own.snr:.3g}, so they got no more noise, and keep their own."
            )
        pixel_mm = min(np.divide(own.sequence.fov_mm or (0, 0), own.matrix))
        if own.scanner.voxel_mm and pixel_mm > 1.1 * min(own.scanner.voxel_mm[:2]):
            found.append(
                f"The scans are coarser than {own.scanner.name or 'a scanner'} can image, so it is "
                f"simulated and timed with their {pixel_mm:.2g} mm pixels."
            )
        if own.scanner.remakes_images:
            source = own.scanner.contrast_from or "the curve that the study states"
            origin = {
                "source": "is the source scans' own. If the real one is lower, this flatters it",
                "curve": f"is one curve of intensity, from {source}. Other lesions may differ",
                "relaxation": "comes from relaxation times. A tissue without them, such as a "
                "lesion, keeps its brightness beside white matter: sweep lesion_contrast",
            }
            found.append(f"Contrast on {own.scanner.name or 'a scanner'} {origin[own.contrast]}.")
    if any(arm["lesion_contrast"] < 1 for arm in results.study["arms"].values()):
        sham = (
            "Clear slices got sham edits"
            if results.study["sham_edits"]
            else "Only lesions were edited"
        )
        found.append(
            f"Fading a lesion leaves its texture and the anatomy that it displaced. {sham}."
        )
    return list(dict.fromkeys(found))


def limits(results: Results) -> list[str]:
    cohort, study, found = results.cohort, results.study, []
    if cohort.virtual_scans:
        found.append("The patients are virtual. These figures say nothing about real disease.")
    if cohort.simulated_scans:
        found.append(
            f"K-space is simulated for {cohort.simulated_scans} of {cohort.scans} scans: it was "
            "made from images, with smooth random phase. Each line keeps the source's own noise."
        )
    found.append("Short scans are simulated from full ones; none was acquired on a scanner.")
    if paths := [own for arm, own in results.protocols.items() if arm not in results.masks]:
        found.append(
            "Eddy currents and the chemical shift of fat are left out. They harm curved paths "
            "more than lines, and the exported sequence does not suppress fat."
            if all(own.imperfections for own in paths)
            else "Decay during the readout, eddy currents and gradient delays are left out, and so "
            "is off-resonance unless the scanner states it. They harm curved paths more than "
            "lines. State them under [imperfections]."
        )
    if any(own.sequence.echo_train > 1 for own in results.protocols.values()):
        found.append(
            "Decay from echo to echo of a train is left out, which flatters its sharpness."
        )
    if reusing := [name for name, arm in study["arms"].items() if arm["start_from"]]:
        found.append(
            f"The readers of {', '.join(reusing)} started from another arm's, so counting that "
            "one's epochs they trained for longer than the table says."
        )
    if any(own.frames for own in results.protocols.values()):
        found.append(
            "A cine's scan time is that of its frames one after another. Gating, breath-holds and "
            "changes from beat to beat are left out."
        )
    if any(isinstance(own[results.reference], OutlineOutcome) for own in results.measures.values()):
        found.append(
            "Dice counts only scans that have the structure, so it ignores false alarms in others."
        )
    if any(own[results.reference].patients < FEW_PATIENTS for own in results.measures.values()):
        found.append(f"Fewer than {FEW_PATIENTS} test patients make the intervals unreliable.")
    if any(own.contrast for own in results.masks.values()):
        found.append("Every contrast is timed under the one sequence, and pictured by the first.")
    found += _about_scanners(results)
    if results.images:
        found.append(
            "Image quality is likeness to the full scan, its noise included. A higher PSNR does "
            "not show that a lesion is easier to find."
        )
        if not any(own.snr or own.scanner.empirical for own in results.protocols.values()):
            found.append("No noise was added, which flatters short scans. Set scanner.snr.")
    for target, facts in cohort.targets.items():
        if facts.level == "slice" and not facts.clear_patients:
            found.append(
                f"Every test patient has {target} somewhere. The trial measures finding the "
                "slices, and says nothing of specificity per patient."
            )
        if (
            results.findings[results.reference][target].small_lesions
            and not facts.small_only_patients
        ):
            found.append(
                f"No test patient has only lesions under {results.small_lesion_mm2:g} mm². The "
                "small lesions here are small cross-sections in patients with larger ones."
            )
        if facts.level == "patient" and any(
            a["pooling"] != "volumes" for a in study["arms"].values()
        ):
            found.append(
                f"{target} is known per patient, so its slices' scores were never checked against "
                "a label. They are a guide to where it lies, and are not calibrated."
            )
        fewest = facts.affected_patients
        if facts.level == "patient":
            fewest = min(fewest, facts.clear_patients)
        if min(fewest, results.findings[results.reference][target].patients) < FEW_PATIENTS:
            found.append(
                f"Fewer than {FEW_PATIENTS} test patients have one of the classes of {target}. "
                "With so few, the intervals are too narrow."
            )
    if study["repeats"] == 1:
        found.append(
            "Each fit was trained once, so the intervals count only the choice of patients. The "
            "verdicts also allow for an assumed luck of training. Set repeats to measure it."
        )
    if cohort.resampled_scans:
        rows, columns = cohort.matrix
        found.append(
            f"{cohort.resampled_scans} scans had another matrix, and were cropped or padded in "
            f"k-space to {rows} x {columns}."
        )
    if cohort.unused_scans:
        found.append(
            f"{cohort.unused_scans} scans had no known label, or were left out by the study."
        )
    if cohort.skipped_on_import:
        found.append(f"The import skipped {cohort.skipped_on_import} items; inspect lists them.")
    if "fastmri-prostate" in cohort.formats:
        found.append(
            "The prostate scans' lines are GRAPPA estimates, averaged as in the full scan."
        )
    mixed = [
        n for n, a in study["arms"].items() if a["coils"] and "simulated" not in a["coils"]["kind"]
    ]
    if mixed:
        found.append(
            f"The coils of {', '.join(mixed)} are mixes fitted to each full scan. They stand for a "
            "scanner built with such coils, and could not be found from the short scan."
        )
    return found + cohort.notes
