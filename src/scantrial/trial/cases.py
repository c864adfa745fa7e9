"""The cases that a report shows: a few examples, and each leading arm's worst mistakes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.data.geometry import is_turned_view
from scantrial.data.loader import with_neighbours
from scantrial.data.orientation import axis_codes
from scantrial.data.scan import Scan
from scantrial.models.imaging import prefetching_images
from scantrial.models.model import Model
from scantrial.models.readers.activation import activation_maps
from scantrial.models.readers.classifier import Classifier
from scantrial.models.readers.kspace_resnet import KSpaceResNet
from scantrial.report.results import ClassificationCase, Results
from scantrial.simulation.grids import to_scan_grid
from scantrial.stats.lesion_matching import DIAMETER
from scantrial.trial.finished_fit import FinishedFit
from scantrial.trial.mistakes import rank_mistakes
from scantrial.trial.plan import Plan

Images = NDArray[np.float32]
_SIZE_QUANTILES = (0.1, 0.4, 0.8)  # of the lesions whose slices are examples
_MAX_COMPARED_ARMS, _MAX_LISTED = 4, 60  # beside the reference; of each arm and kind of mistake
# Each picture is reconstructed anew, so a small trial gets one for every so many test slices.
_MIN_PICTURED, _MAX_PICTURED, _SLICES_PER_PICTURE = 4, 60, 12
_MARK_RADIUS = 0.04  # as a fraction of the image


def gather_cases(
    plan: Plan, fits: list[FinishedFit], results: Results, calls: pd.DataFrame
) -> tuple[list[ClassificationCase], dict[str, list[ClassificationCase]]]:
    """Return the examples, and by arm the mistakes of the leading arms and of the reference.

    Args:
        fits: those that were tested, with the first seed.
        calls: the table of `list_calls`, with each patient's `number`.
    """
    compared = [*results.leading_arms[:_MAX_COMPARED_ARMS], results.reference]
    examples = _pick_examples(calls[calls["target"] == plan.binary_targets[0].settings.name])
    wrong = rank_mistakes(calls[calls["arm"].isin(compared)])
    wrong = wrong.groupby(["arm", "truth"]).head(_MAX_LISTED)
    slices = sum(plan.subset(fit.split.test).slices for fit in fits if fit.name == compared[0])
    count = np.clip(slices // _SLICES_PER_PICTURE, _MIN_PICTURED, _MAX_PICTURED)
    pictured = _take_turns(wrong, compared)[:count]

    rows = calls[calls["item"].isin([*examples, *wrong["item"]])]
    # Of an item's rows, the surest says where a false mark lies.
    items = rows.sort_values("score").drop_duplicates("item", keep="last").set_index("item")
    cases = _list_cases(items, rows)
    members = {(one.patient, one.visit): index for index, one in enumerate(plan.cohort.members)}
    places, sources = {}, {t.settings.name: t.settings.source for t in plan.binary_targets}
    for item in {*examples, *pictured}:
        row = items.loc[item]
        member = members[row["patient"], row["scan"]]
        scan = plan.cohort.scan(member)
        places[item] = member, int(row["slice"]) if row["slice"] >= 0 else scan.slices // 2
        outline = _outline_item(
            row, plan.cohort.outline(member, sources[row["target"]], places[item][1])
        )
        cases[item] = replace(
            cases[item], outline=turn_upright(outline, scan), aspect=upright_aspect(scan)
        )
    for fit in fits:
        wanted = {*examples, *(pictured if fit.name in compared else ())}
        tested = {item: places[item] for item in wanted if items["patient"][item] in fit.split.test}
        _add_pictures(cases, tested, fit, plan, examples[:1])
    mistakes = {arm: [cases[i] for i in wrong["item"][wrong["arm"] == arm]] for arm in compared}
    return [cases[item] for item in examples], mistakes


def _pick_examples(calls: pd.DataFrame) -> list[int]:
    """Return a few items by lesion size, the largest first, and one with none. No score counts."""
    ranked = calls.drop_duplicates("item").sort_values([DIAMETER, "item"])
    positives = ranked["item"][ranked["truth"]].tolist()
    # A slice that is listed for its false mark was chosen by a score.
    negatives = ranked["item"][~ranked["truth"] & (ranked["unit"] != "lesion")].tolist()
    places = sorted({int(q * len(positives)) for q in _SIZE_QUANTILES}, reverse=True)
    return [positives[place] for place in places if positives] + negatives[len(negatives) // 2 :][
        :1
    ]


def _take_turns(wrong: pd.DataFrame, arms: Sequence[str]) -> list[int]:
    """Return the items in the order of their claim to a picture.

    Misses get two turns for each false alarm's, and the first arm as many as all the others.
    """

    def interleave(*lists: list[int]) -> list[int]:
        items = chain.from_iterable(zip_longest(*lists))
        return list(dict.fromkeys(item for item in items if item is not None))

    by_arm = []
    for rows in (wrong[wrong["arm"] == arm] for arm in arms):
        misses, false_alarms = (rows["item"][rows["truth"] == kind].tolist() for kind in (1, 0))
        by_arm.append(interleave(misses[::2], misses[1::2], false_alarms))
    return interleave(by_arm[0], interleave(*by_arm[1:]))


def _list_cases(items: pd.DataFrame, calls: pd.DataFrame) -> dict[int, ClassificationCase]:
    cases = {
        item: ClassificationCase(
            target=row["target"],
            patient_number=row["number"],
            scan=int(row["scan"]),
            slice=row["slice"] if row["slice"] >= 0 else None,
            truth=row["truth"],
            diameter_mm=row[DIAMETER] if row["truth"] and row[DIAMETER] > 0 else None,
            scores={},
            calls={},
        )
        for item, row in items.to_dict("index").items()
    }
    for item, arm, score, call in calls[["item", "arm", "score", "call"]].to_numpy():
        cases[item].scores[arm], cases[item].calls[arm] = score, call
    return cases


def _outline_item(row: pd.Series, lesions: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a slice's lesions, or the one that is meant, or a disc around a false mark."""
    if row["unit"] != "lesion":
        return lesions
    place = int(row["row"]), int(row["column"])
    if row["truth"]:
        components, _ = ndimage.label(lesions, np.ones((3, 3)))
        return lesions & (components == components[place])
    offsets = np.indices(lesions.shape) - np.reshape(place, (2, 1, 1))
    return np.hypot(*offsets) <= _MARK_RADIUS * max(lesions.shape)


def _add_pictures(
    cases: dict[int, ClassificationCase],
    places: dict[int, tuple[int, int]],
    fit: FinishedFit,
    plan: Plan,
    with_activations: Collection[int],
) -> None:
    """Give cases this fit's images, given each one's member of the cohort and slice."""
    if not places:
        return
    model, members = fit.load_model(), sorted({member for member, _ in places.values()})
    scans, still = (fit.scans[member] for member in members), fit.card.protocol.without_motion()
    with prefetching_images(model.reconstruction, scans, [still]):
        for member in members:
            scan = plan.cohort.scan(member)
            indices = {item: index for item, (of, index) in sorted(places.items()) if of == member}
            images = read_images(model, fit, member, list(indices.values()))
            for (item, index), frames in zip(indices.items(), images, strict=True):
                cases[item].images[fit.name] = turn_upright(frames[0], scan)
                if item in with_activations:
                    maps = _read_activations(model, fit, member, index)
                    if maps is not None:
                        cases[item].activations[fit.name] = turn_upright(maps, scan)


def read_images(model: Model, fit: FinishedFit, member: int, indices: list[int]) -> Images:
    """Return an arm's images (slices, frames, rows, columns), on the scan's own grid."""
    images = model.reconstruct(fit.scans[member], indices, fit.card.protocol.without_motion())
    return _to_stored_grid(images, fit, member)


def _read_activations(model: Model, fit: FinishedFit, member: int, index: int) -> Images | None:
    """Return (early and late, rows, columns), if the reader has a backbone on images."""
    reader, prepared = model.frozen_reader, fit.scans[member]
    if not isinstance(reader, Classifier) or isinstance(reader, KSpaceResNet):
        return None
    slices = with_neighbours(prepared.slices([index]), reader.context)
    with torch.no_grad():
        measurement, _ = model.input_loader(prepared, fit.card.protocol)([i for _, i in slices])
    maps = _to_stored_grid(activation_maps(reader, measurement, 0)[0].cpu(), fit, member)
    return maps / np.maximum(maps.max(axis=(1, 2), keepdims=True), 1e-20)


def _to_stored_grid(images: torch.Tensor, fit: FinishedFit, member: int) -> Images:
    cohort = fit.scans.cohort
    on_scan_grid = to_scan_grid(images, fit.card.protocol, cohort.scan(member))
    return cohort.transpose_images(member, on_scan_grid.numpy())


def _is_turned(scan: Scan) -> bool:
    return is_turned_view(axis_codes(scan) or "")


def turn_upright(images: NDArray[Any], scan: Scan) -> NDArray[Any]:
    """Return a scan's images (..., rows, columns) as radiologists view them."""
    return np.flip(images.mT, -1) if _is_turned(scan) else images


def upright_aspect(scan: Scan) -> float:
    """Return a pixel's height over its width, in the images of `turn_upright`."""
    return 1 / scan.pixel_aspect if _is_turned(scan) else scan.pixel_aspect
