"""From a run's fits and predictions to what its report needs."""

import platform
from importlib.metadata import version

import numpy as np
import pandas as pd

from scantrial.acquisition.protocol import Acquisition
from scantrial.base.files import digest
from scantrial.base.version import VERSION
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan
from scantrial.learning.device import best_device, has_bfloat16
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.fourier import resize_centred
from scantrial.report import wording
from scantrial.report.results import Case, CohortFacts, Floor, Masks, Results, TargetFacts
from scantrial.stats.comparison import compare
from scantrial.stats.floor import score_by_position
from scantrial.stats.predictions import AREA
from scantrial.stats.roc import roc_area
from scantrial.trial.fit import Fit
from scantrial.trial.plan import Plan

_SWAPPED = (
    "The split names no labelled test patients, so its validation patients were tested, and masks "
    "and thresholds were chosen on some of its training patients."
)


def cohort_fingerprint(plan: Plan) -> str:
    """Changes if the scans, their labels, lesions or division does."""
    groups = [group for s in plan.splits for group in (s.train, s.validation, s.test)]
    scans = [plan.fingerprint(plan.members(patients)) for patients in groups]
    used = [plan.cohort.members[index] for index in plan.members(plan.splits[0].patients)]
    return digest(
        scans, [m.largest_lesions_mm2(f.source) for m in used for f in plan.study.targets]
    )


def results(
    plan: Plan, tested: list[Fit], deployed: dict[str, Fit], predictions: pd.DataFrame
) -> Results:
    study = plan.study
    comparison = compare(
        predictions,
        reference=study.reference,
        margin=study.margin,
        small_lesion_mm2=study.small_lesion_mm2,
        prevalence=study.prevalence,
    )
    found = Results(
        **dict(comparison),
        cost={
            name: study.sequence.cost(len(fit.acquisition.lines), len(fit.grid.lines))
            for name, fit in deployed.items()
        },
        masks={
            name: Masks(
                available=fit.grid.available,
                deployed=fit.acquisition.lines,
                folds=[other.acquisition.lines for other in tested if other.name == name],
            )
            for name, fit in deployed.items()
        },
        floor={
            finding.name: _floor(plan, target)
            for target, finding in enumerate(study.targets)
            if plan.levels[target] == "slice"
        },
        cohort=_cohort_facts(plan),
        seed=study.seed,
        study=study.model_dump(mode="json"),
        versions={"scantrial": VERSION, "python": platform.python_version()}
        | {name: version(name) for name in ("torch", "numpy", "scipy")},
        device=best_device().type,
        precision="bfloat16" if has_bfloat16() else "float32",
    )
    found.answer, found.limits = wording.answer(found), wording.limits(found)
    return found


def _floor(plan: Plan, target: int) -> Floor:
    """Slice position alone, fitted and tested on the same patients as the arms."""

    def known(patients: tuple[str, ...]) -> pd.DataFrame:
        members = plan.members(patients)
        names = [plan.cohort.members[i].patient for i in members for _ in plan.truth[i]]
        table = {
            "position": np.concatenate([plan.cohort.scan(i).slice_positions for i in members]),
            "truth": np.concatenate([plan.truth[i][:, target] for i in members], dtype=float),
        }
        return pd.DataFrame(table | {"patient": names}).dropna()

    folds = []
    for split in plan.splits:
        if split.test:
            seen, test = known(split.train + split.validation), known(split.test)
            positions, truth = seen["position"].to_numpy(), seen["truth"].to_numpy()
            folds.append(test.assign(score=score_by_position(positions, truth, test["position"])))
    rows = pd.concat(folds)
    area = roc_area(rows["truth"], rows["score"], rows["patient"])
    return Floor(auc=area.estimate().value, auc_ci=area.interval())


def _cohort_facts(plan: Plan) -> CohortFacts:
    cohort, split = plan.cohort, plan.splits[0]
    used = plan.members(split.patients)
    members = [cohort.members[index] for index in used]
    tested = plan.members([patient for own in plan.splits for patient in own.test])
    patients = np.array([cohort.members[index].patient for index in tested])
    targets = {}
    for target, finding in enumerate(plan.study.targets):
        highest = pd.Series([np.fmax.reduce(plan.truth[index][:, target]) for index in tested])
        highest = highest.groupby(patients).max()
        largest: dict[str, float] = {}
        for member in (cohort.members[index] for index in tested):
            for area in member.largest_lesions_mm2(finding.source).values():
                largest[member.patient] = max(largest.get(member.patient, 0), area)
        targets[finding.name] = TargetFacts(
            level=plan.levels[target],
            affected_patients=int((highest == 1).sum()),
            clear_patients=int((highest == 0).sum()),
            small_only_patients=sum(a < plan.study.small_lesion_mm2 for a in largest.values()),
        )
    return CohortFacts(
        fingerprint=cohort_fingerprint(plan),
        patients=len({member.patient for member in members}),
        test_patients=len(set(patients)),
        scans=len(members),
        slices=sum(member.scan.shape[0] for member in members),
        matrix=plan.grids[-1].matrix,
        simulated_scans=sum(member.scan.simulated for member in members),
        virtual_scans=sum(member.scan.source_format == "virtual" for member in members),
        resampled_scans=sum(m.scan.shape[-2:] != plan.grids[-1].matrix for m in members),
        unused_scans=len(cohort) - len(members),
        skipped_on_import=len(cohort.skipped),
        notes=cohort.notes + [_SWAPPED] * split.tests_on_validation,
        formats=sorted({member.scan.source_format for member in members}),
        targets=targets,
    )


def cases(plan: Plan, tested: list[Fit], predictions: pd.DataFrame) -> list[Case]:
    """A few test slices of the first target, picked by lesion size and never by score."""
    name = plan.study.targets[0].name
    table = predictions.assign(
        **{column: 0 for column in ("scan", "repeat", AREA) if column not in predictions}
    )
    table = table[(table["target"] == name) & (table["repeat"] == 0)].fillna({"slice": -1})
    own = table[table["arm"] == plan.study.reference].sort_values(AREA, kind="stable")
    positive, negative = own[own["truth"] == 1], own[own["truth"] == 0]
    places = sorted({int(share * len(positive)) for share in (0.1, 0.4, 0.8)}, reverse=True)
    members = {(m.patient, m.visit): index for index, m in enumerate(plan.cohort.members)}
    shown = []
    for row in [*(positive.iloc[place] for place in places), negative.iloc[len(negative) // 2]]:
        member = members[row["patient"], row["scan"]]
        scan = plan.cohort.scan(member)
        index = int(row["slice"]) if row["slice"] >= 0 else scan.slices // 2
        key = ["patient", "scan", "slice"]
        readings = table[(table[key] == row[key]).all(axis=1)].set_index("arm")
        fits = [fit for fit in tested if fit.split.fold == row["fold"] and fit.repeat == 0]
        shown.append(
            Case(
                target=name,
                truth=bool(row["truth"]),
                area_mm2=float(row[AREA]) if row[AREA] > 0 else None,
                outline=plan.cohort.outline(member, plan.study.targets[0].source, index),
                aspect=scan.pixel_aspect,
                images={f.name: _as_seen(f.scans.scan(member), index, f.acquisition) for f in fits},
                scores=readings["score"].to_dict(),
                calls=(readings["score"] >= readings["threshold"]).to_dict(),
            )
        )
    return shown


def _as_seen(scan: Scan, index: int, acquisition: Acquisition) -> np.ndarray:
    """The zero-filled image of what an arm measured, back on the scan's own grid."""
    measured = acquisition.measure([(scan, index)])
    samples = resize_centred(measured.samples, scan.matrix[0], -2)
    image = Measurement(samples, measured.lines, scan.matrix[1]).zero_filled()
    return scan.cropped(root_sum_of_squares(image)[0]).numpy()
