"""The pictures of a run's report: test slices as each arm saw them, and its trajectories."""

import numpy as np
import pandas as pd
import torch

from scantrial.acquisition.gradients import RASTER_S, gradient_and_slew
from scantrial.acquisition.matching import nearest_frames
from scantrial.data.scan import Scan
from scantrial.learning.supervised import for_inference
from scantrial.physics.gridding import gridded, sample_density
from scantrial.report.results import (
    Case,
    Exhibits,
    ImageCase,
    OutlineCase,
    OutlinePanel,
    PathExhibit,
)
from scantrial.stats.predictions import AREA, DICE
from scantrial.trial.fit import Fit
from scantrial.trial.measures import structures_of
from scantrial.trial.plan import Plan


def exhibits(
    plan: Plan, tested: list[Fit], deployed: dict[str, Fit], predictions: pd.DataFrame
) -> Exhibits:
    by_slice = [rows for fit in tested for rows in fit.slice_scores()]
    return Exhibits(
        slice_scores=pd.concat(by_slice, ignore_index=True) if by_slice else None,
        cases=_cases(plan, tested, predictions) if plan.study.findings else [],
        images=_image_cases(tested) if plan.study.rates_images else [],
        paths=_paths(deployed),
        outlines=_outline_cases(plan, tested, predictions) if DICE in predictions else [],
        structures=[
            " and ".join(target.name for target in plan.study.outlines if own[0] in target.label)
            for own in structures_of(plan.study.outlines)
        ],
    )


def _cases(plan: Plan, tested: list[Fit], predictions: pd.DataFrame) -> list[Case]:
    """A few test slices of the first target, picked by lesion size and never by score."""
    name = plan.study.findings[0].name
    table = predictions.assign(
        **{column: 0 for column in ("scan", "repeat", AREA) if column not in predictions}
    )
    table = table[(table["target"] == name) & (table["repeat"] == 0)].fillna({"slice": -1})
    own = table[table["arm"] == plan.study.reference].sort_values(AREA, kind="stable")
    positive, negative = own[own["truth"] == 1], own[own["truth"] == 0]
    places = sorted({int(share * len(positive)) for share in (0.1, 0.4, 0.8)}, reverse=True)
    members = {(m.patient, m.visit): index for index, m in enumerate(plan.cohort.members)}
    shown: list[Case] = []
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
                outline=plan.cohort.outline(member, plan.study.findings[0].source, index),
                aspect=scan.pixel_aspect,
                images={f.name: _as_seen(f, member, index, scan)[0] for f in fits},
                scores=readings["score"].to_dict(),
                calls=(readings["score"] >= readings["threshold"]).to_dict(),
                activations={
                    f.name: maps
                    for f in ([] if shown else fits)
                    if (maps := _evidence(f, member, index, scan)) is not None
                },
            )
        )
    return shown


def _as_seen(fit: Fit, member: int, index: int, source: Scan) -> np.ndarray:
    """An arm's images (frames, rows, columns) of one slice, back on the source's own grid."""
    image = fit.imaging.images(fit.scans.scan(member), [index])
    return fit.grid.on_grid_of(source, image)[0].numpy()


def _evidence(fit: Fit, member: int, index: int, source: Scan) -> np.ndarray | None:
    assert fit.scoring is not None
    if (found := fit.scoring.activations(member, index, 0)) is None:
        return None
    maps = fit.grid.on_grid_of(source, found).numpy()
    return maps / np.maximum(maps.max(axis=(1, 2), keepdims=True), 1e-20)


def _outline_cases(plan: Plan, tested: list[Fit], predictions: pd.DataFrame) -> list[OutlineCase]:
    """The test scans that the arms outlined with the median Dice, and with the lowest."""
    rows = predictions.assign(**{name: 0 for name in ("scan", "repeat") if name not in predictions})
    rows = rows[rows[DICE].notna() & (rows["repeat"] == 0)]
    ranked = rows.groupby(["patient", "scan", "fold"])[DICE].mean().sort_values().index
    members = {(m.patient, m.visit): index for index, m in enumerate(plan.cohort.members)}
    shown = []
    for title, (patient, visit, fold) in (
        ("median", ranked[len(ranked) // 2]),
        ("lowest", ranked[0]),
    ):
        member, panels = members[patient, visit], {}
        scan, own = (
            plan.cohort.scan(member),
            rows[(rows["patient"] == patient) & (rows["scan"] == visit)],
        )
        fits = {
            f.name: f for f in tested if f.split.fold == fold and not f.repeat and f.arm.outlines
        }
        reference = fits[plan.study.reference]
        assert reference.reading is not None
        true = reference.reading.outlines.of(member)
        index = int((true > 0).sum(axis=(1, 2, 3)).argmax())
        contrast, frame = reference.grid.volume(scan)
        full = scan.image([index])[0, contrast, frame : frame + true.shape[1]]
        for name, fit in fits.items():
            assert fit.scoring is not None
            classes = fit.scoring.read(
                for_inference(fit.scoring.reading.trained()), member, [index]
            ).classes
            assert classes is not None
            images = _as_seen(fit, member, index, scan)
            images = images[nearest_frames(classes.shape[1], len(images))]
            overlaps = own[own["arm"] == name].set_index("target")[DICE].to_dict()
            panels[name] = OutlinePanel(_windowed(images), classes[0], overlaps)
        still = int((true[index] > 0).sum(axis=(1, 2)).argmax())
        drawn = OutlinePanel(_windowed(full), true[index], {})
        shown.append(OutlineCase(title, drawn, panels, still, scan.pixel_aspect))
    return shown


def _windowed(images: np.ndarray) -> np.ndarray:
    return images / (np.percentile(images, 99.5) or 1)


def _image_cases(tested: list[Fit]) -> list[ImageCase]:
    """The middle slices of the first two test scans."""
    fits = [fit for fit in tested if fit.split is tested[0].split and fit.repeat == 0]
    shown = []
    for member in fits[0].test[:2]:
        source = fits[0].plan.cohort.scan(member)
        index, images, errors = source.slices // 2, {}, {}
        for fit in fits:
            scan = fit.scans.scan(member)
            truth = fit.grid.reference([(scan, index)])[0]
            peak = truth.quantile(0.998).clamp_min(1e-30)
            image = fit.imaging.images(scan, [index])[0, 0]
            images[fit.name], errors[fit.name] = image / peak, (image - truth).abs() / peak
            if fit.name == fit.plan.study.reference:
                full = truth / peak
        aspect = fits[0].grid.readout.fov_mm[0] / fits[0].grid.readout.fov_mm[1]
        shown.append(
            ImageCase(
                full=full.numpy(),
                images={arm: image.numpy() for arm, image in images.items()},
                errors={arm: error.numpy() for arm, error in errors.items()},
                shape=aspect,
            )
        )
    return shown


def _paths(deployed: dict[str, Fit]) -> list[PathExhibit]:
    """Each distinct trajectory, once."""
    users: dict[object, list[Fit]] = {}
    for fit in deployed.values():
        if fit.acquisition.trajectory:
            users.setdefault((fit.acquisition.trajectory, fit.grid.readout), []).append(fit)
    paths = []
    for fits in users.values():
        fit, schedule = fits[0], fits[0].acquisition.schedule()
        points, shape = torch.from_numpy(schedule.shots).flatten(0, 1), fit.grid.matrix
        weights = (1 / sample_density(points, shape)[1]).to(torch.complex64)
        spread = gridded(weights[None], points, shape)[0].abs()
        gradient, slew = gradient_and_slew(schedule.waveforms.hz_m)
        start = fit.start.trajectory
        paths.append(
            PathExhibit(
                arms=[own.name for own in fits],
                start=start.coordinates if start and fit.arm.learn else None,
                coordinates=schedule.shots,
                matrix=shape,
                time_ms=(np.arange(len(gradient)) - schedule.waveforms.adc_start) * RASTER_S * 1e3,
                gradient_mt_m=gradient,
                slew_t_m_s=slew,
                limits=schedule.readout.limits,
                point_spread=(spread / spread.max()).numpy(),
            )
        )
    return paths
