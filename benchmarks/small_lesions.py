"""What a short scan loses of inserted lesions, and what their reader finds in real patients.

    python -m benchmarks.small_lesions FLAIR_COHORT MS_FOLDER OUT

MS_FOLDER has `patientNN_mask.nii.gz`, and for some patients `patientNN_flair.nii.gz`. Those
patients are read at the end, and the others' masks give the shapes.
"""

import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

import scantrial
from scantrial.data.formats import read_segmentation
from scantrial.stats.lesion_matching import HIT_DISTANCE_MM, match_lesions

EXAMPLE = Path(__file__).parents[1] / "examples" / "small-lesions.toml"
SIZES_MM, THICK_SLICE = [3, 4, 5, 7, 10], 6  # the latter in slices of 1 mm
SCAN = ["patient", "scan"]


def run_example(cohort, ms_folder, out):
    shapes = out / "shapes"
    shapes.mkdir(parents=True, exist_ok=True)
    for mask in ms_folder.glob("*_mask.nii.gz"):
        if not mask.with_name(mask.name.replace("mask", "flair")).exists():
            shutil.copy(mask, shapes)
    study = out / "study.toml"
    study.write_text(EXAMPLE.read_text().replace("[insertion]", '[insertion]\nshapes = "shapes"'))
    return scantrial.run(study, cohort, out / "run", jobs=1, progress=True)


def threshold_at_one_false_positive(rows):
    """Return the score that marks must exceed, for at most one false positive in each scan."""
    scores = np.sort(rows.loc[rows["kind"] == "false positive", "score"])[::-1]
    return np.append(scores, np.zeros(len(rows)))[(rows["kind"] == "scan").sum()]


def print_sensitivity(run):
    """By the diameter that was inserted, with intervals by patient at a fixed threshold."""
    inserted = pd.read_csv(run.folder / "inserted/insertions.csv").query("sham == 0")
    for arm, rows in pd.read_csv(run.folder / "lesions.csv").groupby("arm", sort=False):
        lesions = rows[rows["kind"] == "lesion"].reset_index()
        pairs = lesions.merge(inserted, on=SCAN, suffixes=("_mask", ""))
        offsets = [pairs[axis] - pairs[f"{axis}_mask"] for axis in ("slice", "row", "column")]
        nearest = pairs.assign(apart=np.hypot(6 * offsets[0], np.hypot(*offsets[1:])))
        lesions = nearest.sort_values("apart").drop_duplicates("index")
        lesions = lesions.assign(is_found=lesions["score"] > threshold_at_one_false_positive(rows))
        outcome = run.results.arms[arm]["lesion"]
        at_one = next(p for p in outcome.lesions.froc if p.false_positives_per_scan == 1)
        seconds = run.results.cost[arm].scan_time_s
        print(f"{arm}, {seconds:.0f} s: {at_one}; slice AUROC {outcome.auc:.3f}")
        for size, group in lesions.groupby(pd.cut(lesions["diameter_mm"], SIZES_MM), observed=True):
            found = scantrial.bootstrap("mean", group["is_found"], patient=group["patient"])
            print(f"  {size} mm: {found.value:.2f} {np.round(found.ci, 2)} of {len(group)}")


def print_shams(run, source):
    """The reader's score at each site, against that of the shams in the same scans.

    With the lesions inserted, that is their detection. In the source's untouched slices, all sites
    are shams, and the same labels must score at chance.
    """
    cohort, model = scantrial.Cohort(run.folder / "inserted"), run.model("full")
    study = run.results.study
    settings = study["insertion"] | {
        "contrast": 0,
        "copies": 1,
        "shapes": run.folder.parent / "shapes",
    }
    blank = scantrial.insert_lesions(source, run.folder.parent / "blank", seed=1, **settings)
    tested = set(pd.read_csv(run.predictions)["patient"])
    for title, scans in {"lesions": cohort, "lesions of no contrast": blank}.items():
        sites, at_sites, at_slices = pd.read_csv(scans.folder / "insertions.csv"), [], []
        for index, member in enumerate(scans.members):
            if member.patient not in tested:
                continue
            probabilities = model.lesion_maps(scans.scan(index))["lesion"]
            reach = round(HIT_DISTANCE_MM / scans.voxel_mm(index)[0])
            for site in sites[
                (sites[SCAN] == [member.patient, member.visit]).all(axis=1)
            ].itertuples():
                rows, columns = (
                    slice(round(at) - reach, round(at) + reach + 1)
                    for at in (site.row, site.column)
                )
                score = probabilities[round(site.slice), rows, columns].max()
                at_sites.append((1 - site.sham, score, member.patient))
            for label, image in zip(member.labels["lesion"], probabilities, strict=True):
                at_slices += [] if label is None else [(label, image.max(), member.patient)]
        for unit, cases in {"sites": at_sites, "slices": at_slices}.items():
            truth, score, patient = zip(*cases, strict=True)
            area = scantrial.bootstrap("auc", truth, score, patient=patient)
            print(f"{title}, {len(cases)} {unit}: AUROC {area.value:.3f} {np.round(area.ci, 3)}")


def print_real_patients(run, ms_folder, out):
    """Their slices are averaged to the training scans' thickness. A mask keeps any lesion voxel."""
    for flair in sorted(ms_folder.glob("*_flair.nii.gz")):
        for kind, combine in {"flair": np.mean, "mask": np.max}.items():
            image = nibabel.load(flair.with_name(flair.name.replace("flair", kind)))
            voxels = image.get_fdata()[:, :, : image.shape[2] // THICK_SLICE * THICK_SLICE]
            thick = combine(voxels.reshape(*voxels.shape[:2], -1, THICK_SLICE), axis=3)
            affine = image.affine @ np.diag([1, 1, THICK_SLICE, 1])
            nibabel.save(nibabel.Nifti1Image(thick, affine), out / f"{kind}.nii.gz")
        scan = scantrial.read_scan(out / "flair.nii.gz")
        outlines = read_segmentation(out / "mask.nii.gz", scan)[:, 0] > 0
        for arm in run.results.arms:
            model = run.model(arm)
            rows = match_lesions(model.lesion_maps(scan)["lesion"], outlines, scan.voxel_mm[:2])
            lesions, marks = (rows[rows["kind"] == kind] for kind in ("lesion", "false positive"))
            sizes = pd.cut(lesions["diameter_mm"], [0, 3, 5, 10, np.inf], right=False)
            counts = (lesions["score"] >= 0.5).groupby(sizes, observed=False).agg(["sum", "size"])
            found = ", ".join(f"{size}: {a} of {b}" for size, a, b in counts.itertuples())
            print(f"{flair.name}, {arm}: {found}; {(marks['score'] >= 0.5).sum()} false")
        print(" ", set(run.model("full").predict(scan).get("note", ["assessed"])))


if __name__ == "__main__":
    cohort, ms_folder, out = map(Path, sys.argv[1:])
    run = run_example(cohort, ms_folder, out)
    print(run.results.answer)
    print_sensitivity(run)
    print_shams(run, cohort)
    print_real_patients(run, ms_folder, out)
