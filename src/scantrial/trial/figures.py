"""What the report's figures show: test slices as each arm saw them, and the trajectories."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pandas as pd
import torch

from scantrial.data.loader import load_source
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation
from scantrial.models.model import Model
from scantrial.physics.constants import RASTER_S
from scantrial.physics.gridding import adjoint_nufft, sample_density
from scantrial.protocol.compatibility import locate_images, nearest_frames
from scantrial.protocol.gradients import gradient_and_slew
from scantrial.protocol.trains import ShotTrains
from scantrial.report.results import (
    Figures,
    ImageCase,
    Results,
    SegmentationCase,
    SegmentationPanel,
    TrajectoryFigure,
)
from scantrial.simulation.grids import class_map
from scantrial.simulation.tissue_signals import reference_images
from scantrial.stats.predictions import AREA, DICE
from scantrial.trial.cases import Images, gather_cases, read_images, turn_upright, upright_aspect
from scantrial.trial.finished_fit import FinishedFit, deployed_fits
from scantrial.trial.plan import Plan


def gather_figures(
    plan: Plan,
    fits: list[FinishedFit],
    results: Results,
    predictions: pd.DataFrame,
    slices: pd.DataFrame | None,
    calls: pd.DataFrame,
) -> Figures:
    """Return the figures' content, given the tables of `predictions.csv` and `slices.csv`.

    Args:
        calls: the table of `list_calls`, with each patient's `number`.
    """
    rows = _first_repeat(predictions)
    tested = [fit for fit in fits if fit.split.test and fit.repeat == 0]
    gallery = _Gallery(plan, tested)
    cases, mistakes = gather_cases(plan, tested, results, calls) if len(calls) else ([], {})
    segmentation = deployed_fits(fits)[plan.study.reference].card.segmentation
    return Figures(
        slice_scores=None if slices is None else _first_repeat(slices),
        cases=cases,
        mistakes=mistakes,
        images=gallery.image_cases() if plan.study.rates_images else [],
        trajectories=_trajectories(list(deployed_fits(fits).values())),
        outlines=gallery.segmentation_cases(rows) if DICE in rows else [],
        structures=[
            " and ".join(
                region.name for region in segmentation.regions if values[0] in region.label
            )
            for values in segmentation.structures
        ]
        if segmentation
        else [],
    )


def _first_repeat(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the first seed, with the columns that a file leaves out if all are 0."""
    defaults = {name: 0 for name in ("scan", "repeat", "fold", AREA) if name not in table}
    return table.assign(**defaults).query("repeat == 0")


class _Gallery:
    """Picks test slices, and has each arm's model of the right fold look at them."""

    def __init__(self, plan: Plan, fits: list[FinishedFit]) -> None:
        self.plan, self.cohort, self.fits = plan, plan.cohort, fits
        self.members = {(m.patient, m.visit): index for index, m in enumerate(plan.cohort.members)}
        self.model: Callable[[FinishedFit], Model] = lru_cache(1)(FinishedFit.load_model)

    def segmentation_cases(self, predictions: pd.DataFrame) -> list[SegmentationCase]:
        """Return the test scans that the arms segmented with the median and the lowest Dice."""
        rows = predictions.dropna(subset=DICE)
        ranked = rows.groupby(["patient", "scan", "fold"])[DICE].mean().sort_values().index
        picks = {"median": ranked[len(ranked) // 2], "lowest": ranked[0]}
        return [self._segmentation_case(title, rows, *scan) for title, scan in picks.items()]

    def _segmentation_case(
        self, title: str, predictions: pd.DataFrame, patient: str, visit: int, fold: int
    ) -> SegmentationCase:
        member = self.members[patient, visit]
        scan = self.cohort.scan(member)
        rows = predictions[(predictions["patient"] == patient) & (predictions["scan"] == visit)]
        fits = {
            fit.name: fit for fit in self.fits if fit.split.fold == fold and fit.card.structures
        }
        card = fits[self.plan.study.reference].card
        true = class_map(self.cohort.segmentation(member), card.structures, card.protocol, scan)
        index = int((true > 0).sum(axis=(1, 2, 3)).argmax())
        panels = {}
        for name, fit in fits.items():
            cohort, model = fit.scans.cohort, self.model(fit)
            classes = model.read_slices(
                fit.scans[member], [index], onto=cohort.scan(member)
            ).classes
            assert classes is not None
            classes = cohort.transpose_images(member, classes)
            images = read_images(model, fit, member, [index])[0]
            images = images[nearest_frames(classes.shape[1], len(images))]
            dice = rows[rows["arm"] == name].set_index("target")[DICE].to_dict()
            panels[name] = _make_panel(scan, images, classes[0], dice)
        contrasts, frames = locate_images(card.protocol, scan)
        full = scan.image([index])[0, contrasts[0], frames[0] : frames[0] + true.shape[1]]
        drawn_frame = int((true[index] > 0).sum(axis=(1, 2)).argmax())
        drawn = _make_panel(scan, full, true[index], {})
        return SegmentationCase(title, drawn, panels, drawn_frame, upright_aspect(scan))

    def image_cases(self) -> list[ImageCase]:
        """Return the middle slices of the first two test scans."""
        fits, cases = [fit for fit in self.fits if fit.split is self.fits[0].split], []
        for member in self.plan.members(fits[0].split.test)[:2]:
            scan = self.cohort.scan(member)
            index, images, references = scan.slices // 2, {}, {}
            for fit in fits:
                prepared, protocol = fit.scans[member], fit.card.protocol.without_motion()
                cohort = fit.scans.cohort
                source = load_source(prepared.slices([index]), protocol.matrix)
                reference = reference_images(source, protocol)[0, 0, 0]
                white = reference.quantile(0.998).clamp_min(1e-30)
                image = self.model(fit).reconstruct(prepared, [index], protocol)[0, 0]
                images[fit.name], references[fit.name] = (
                    turn_upright(cohort.transpose_images(member, (one / white).numpy()), scan)
                    for one in (image, reference)
                )
            rows, columns = turn_upright(np.empty(scan.matrix, bool), scan).shape
            shape = upright_aspect(scan) * rows / columns
            errors = {arm: np.abs(images[arm] - references[arm]) for arm in images}
            full = references[self.plan.study.reference]
            cases.append(ImageCase(full, images, errors, shape))
        return cases


def _make_panel(
    scan: Scan, images: Images, classes: Segmentation, dice: dict[str, float]
) -> SegmentationPanel:
    windowed = images / (np.percentile(images, 99.5) or 1)
    return SegmentationPanel(turn_upright(windowed, scan), turn_upright(classes, scan), dice)


def _trajectories(deployed: list[FinishedFit]) -> list[TrajectoryFigure]:
    """Return each distinct trajectory once."""
    users: dict[object, list[FinishedFit]] = {}
    for fit in deployed:
        if trajectory := fit.card.protocol.trajectory:
            users.setdefault((trajectory, fit.card.protocol.readout), []).append(fit)
    figures = []
    for fits in users.values():
        protocol = fits[0].card.protocol
        trains, matrix, coordinates = (
            protocol.schedule().trains,
            protocol.matrix,
            protocol.coordinates(),
        )
        assert isinstance(trains, ShotTrains)
        points = torch.from_numpy(coordinates).flatten(0, 1)
        weights = (1 / sample_density(points, matrix)[1]).to(torch.complex64)
        point_spread = adjoint_nufft(weights[None], points, matrix)[0].abs()
        gradient_mt_m, slew_t_m_s = gradient_and_slew(trains.readout_gradients())
        raster_points = np.arange(len(gradient_mt_m)) - trains.shots.adc_start
        is_learned_here = fits[0].arm.learn and fits[0].split.seen
        figures.append(
            TrajectoryFigure(
                arms=[fit.name for fit in fits],
                start=fits[0].fit.card.protocol.coordinates() if is_learned_here else None,
                coordinates=coordinates,
                matrix=matrix,
                time_ms=raster_points * RASTER_S * 1e3,
                gradient_mt_m=gradient_mt_m,
                slew_t_m_s=slew_t_m_s,
                limits=protocol.readout.limits,
                point_spread=(point_spread / point_spread.max()).numpy(),
            )
        )
    return figures
