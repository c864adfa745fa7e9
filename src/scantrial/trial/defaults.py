"""An arm with its defaults worked out, and checked against the scans."""

from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from scantrial.acquisition.masks import centre, line_budget
from scantrial.acquisition.protocol import Acquisition, OtherContrast
from scantrial.acquisition.sampling import Learned, Loupe, Searched, Shots
from scantrial.acquisition.scanner import Scanner
from scantrial.acquisition.sequence import PulseSequence
from scantrial.base.errors import InputError, about
from scantrial.base.settings import Settings, validated
from scantrial.data.cohort import Cohort
from scantrial.networks import LAYOUTS
from scantrial.readers import ReaderSettings
from scantrial.readers.classifier import NetworkSettings
from scantrial.readers.custom import CustomSettings
from scantrial.recon.base import NetworkMethod
from scantrial.recon.cine import InterpolationSettings
from scantrial.recon.maps import check_centre
from scantrial.recon.regularised import SolverSettings
from scantrial.recon.transformer import TransformerForm
from scantrial.recon.zero_filled import RssSettings
from scantrial.trial.arm import Arm
from scantrial.trial.fairness import Setup
from scantrial.trial.study import Study

_READER: TypeAdapter[ReaderSettings] = TypeAdapter(ReaderSettings)
_DENSE_TRAINING = {"epochs": 20, "batch_size": 2, "learning_rate": 4e-3, "optimiser": "muon"}


def setup_of(arm: Arm, study: Study, folder: Path) -> Setup:
    """Return an arm's scanner and sequence: its own keys over the study's, over the preset's."""
    scanner, origin_name = study.scanner.resolved(folder), study.scanner.preset
    timing = (scanner.sequence or PulseSequence()).under(study.sequence)
    if named := arm.scanner:
        if str(named.preset).casefold() == str(study.scanner.preset).casefold():
            named = named.model_copy(update={"preset": None})  # so the study's changes to it hold
        scanner, origin_name = named.resolved(folder, over=scanner), named.preset or origin_name
        if named.sequence or (named.preset and scanner.sequence):  # it brings its own
            geometry = {"fov_mm", "slices", "slice_mm"}
            timing = study.sequence.model_dump(include=geometry, exclude_none=True)
            timing |= PulseSequence().under(scanner.sequence)
    timing = validated(PulseSequence, timing, "sequence").under(arm.sequence)
    origin = Scanner(preset=origin_name).resolved(folder) if origin_name else None
    return Setup(scanner, validated(PulseSequence, timing, "sequence"), origin, origin_name)


def start(
    arm: Arm,
    study: Study,
    grid: Acquisition,
    geometry: dict[str, object],
    frames: int,
    folder: Path,
) -> Acquisition:
    """The arm's acquisition on this grid, before any learning. Raises if it cannot be played.

    `frames` is the median scan's.
    """
    setup = setup_of(arm, study, folder)
    scanner, timing = setup.scanner, setup.sequence.under(None)
    first, *others = arm.contrasts
    if others and scanner.remakes_images:
        raise InputError(
            "a simulated field or voxel has one contrast. Give the scanner only an snr."
        )
    phases = arm.frames or study.frames or (frames if frames > 1 else None)
    phases = phases if arm.frame is None else None
    if phases and (others or scanner.remakes_images or arm.lesion_contrast < 1):
        raise InputError(
            "a cine cannot have several contrasts, fainter lesions, or a scanner beyond its snr "
            "and gradient limits. Drop those, or choose one frame with the arm's key 'frame'."
        )
    stated = arm.imperfections or study.imperfections
    own = {
        "coils": arm.coils or study.coils,
        "contrast": first,
        "others": tuple(OtherContrast(contrast=own, lines=grid.lines) for own in others),
        "frame": arm.frame,
        "imperfections": stated if stated and stated.factors else None,
    }
    sequence = validated(PulseSequence, geometry | timing, "sequence")
    grid = grid.model_copy(update=own).as_cine(phases).on_scanner(scanner, sequence)
    if study.outlines:  # which would stay behind when the head moved. Training moves both itself
        grid = grid.still
    if isinstance(arm.sampling, Shots):
        begun = grid.with_trajectory(arm.sampling.design(grid.readout, folder))
    else:
        begun = grid.drawn(arm.sampling, np.random.default_rng(study.seed))
    if not arm.learn:
        return begun.timed()
    nearest = arm.learn.parametric(begun.coordinates, begun.readout).playable()
    return begun.timed(begun.with_trajectory(nearest))


def spelled_out(arm: Arm, study: Study, starts: list[Acquisition], by_patient: bool) -> Arm:
    solver = SolverSettings(kind="cg-sense")
    reconstruction = arm.reconstruction or (None if study.asked else solver)
    if isinstance(reconstruction, RssSettings):  # which is what having none means
        reconstruction = None
    if isinstance(reconstruction, TransformerForm) and reconstruction.strip is None:
        reconstruction = reconstruction.model_copy(update={"strip": starts[0].matrix[0]})
    own: dict[str, object] = {"coils": starts[0].coils, "reconstruction": reconstruction}
    if arm.learn and arm.learns_for_image:
        learned_for = arm.learn.reconstruction or arm.reconstruction or solver
        budget = {}
        if isinstance(learned_for, NetworkMethod):  # they learn together, and for equally long
            budget = learned_for.model_dump(include={"steps", "batch_size"})
        update = budget | _given(arm.learn) | {"reconstruction": learned_for}
        own["learn"] = arm.learn.model_copy(update=update)
    if not study.asked:
        return arm.model_copy(update=own)
    outlines = len(study.outlines) * arm.outlines
    own["reader"] = reader = _reader(arm, study, starts, bool(reconstruction), bool(outlines))
    classifies = isinstance(reader, NetworkSettings)
    # A patient-level target, or one structure of several, may be a side of the body, which
    # mirroring would scramble.
    training: dict[str, object] = {"flip": not by_patient and outlines < 2}
    training |= {} if classifies or isinstance(reader, CustomSettings) else _DENSE_TRAINING
    training |= _given(study.training) | _given(arm.training)
    learnable = classifies and not study.measures
    usual = "volumes" if outlines and starts[0].cine else "learned" if learnable else "mean"
    own["pooling"] = pooling = arm.pooling or study.pooling or (usual if by_patient else None)
    if (pooling == "learned" and not learnable) or (pooling == "volumes" and not outlines):
        raise InputError(
            '"learned" pooling needs binary targets and a reader with a backbone, and "volumes" '
            'needs outlines among the targets. Give pooling = "mean".'
        )
    if outlines and isinstance(arm.sampling, Searched):
        raise InputError('the search of masks cannot score outlines. Use "learned" in its place.')
    return arm.model_copy(update=own | {"training": study.training.model_copy(update=training)})


def _reader(
    arm: Arm, study: Study, starts: list[Acquisition], reconstructs: bool, outlines: bool
) -> ReaderSettings:
    of_lines = not (starts[0].trajectory or reconstructs or arm.learns_with_reader)
    kind = "kspace-transformer" if starts[0].cine and of_lines else "unet" if outlines else "image"
    reader = arm.reader or _READER.validate_python(kind)
    if not isinstance(reader, NetworkSettings):
        whole_lines = isinstance(reader, TransformerForm) and reader.strip is None
        update: dict[str, object] = {"strip": starts[0].matrix[0]} if whole_lines else {}
        return reader.model_copy(update=update | {"weights": reader.weights or "none"})
    reader = _READER.validate_python(_given(study.reader) | _given(reader))
    assert isinstance(reader, NetworkSettings)
    coarse = min(starts[0].matrix) >= 192 and not reconstructs and _is_short(arm, starts)
    defaults = {
        "weights": "imagenet" if LAYOUTS[reader.backbone].imagenet else "none",
        "downsample": 2 if coarse else 1,
    }
    return reader.model_copy(update=defaults | _given(reader))


def _is_short(arm: Arm, starts: list[Acquisition]) -> bool:
    """Whether it measures no detail that halving the matrix would lose."""
    if arm.train_rates:
        return max(arm.train_rates) <= 0.25
    if starts[0].trajectory is None:
        return all(len(own.lines) <= 0.25 * len(own.available_lines) for own in starts)
    within = all((np.abs(own.coordinates) <= 0.45 * own.readout.edge).all() for own in starts)
    return within and not arm.learns_for_image


def check_scans(arm: Arm, cohort: Cohort, used: list[int], starts: list[Acquisition]) -> None:
    """Every scan must be a full one, from which this arm's samples and coils can be made."""
    if arm.train_rates:
        lines, counts = starts[0].available_lines, len(starts[0].lines)
        least, most = (line_budget(rate, lines) for rate in sorted(arm.train_rates))
        if not least <= counts <= most:
            raise InputError(
                f"train_rates give {least} to {most} lines, and it has {counts}. Widen them."
            )
    if arm.lesion_contrast < 1 and len(arm.contrasts) > 1:
        raise InputError("lesion_contrast fades one contrast. Give one.")
    if arm.lesion_contrast < 1 and not any(cohort.members[index].scan.lesion for index in used):
        raise InputError("lesion_contrast needs outlines. Import the cohort with a 'mask' column.")
    grids, most_coils = {begun.full for begun in starts}, 1
    for index in used:
        scan = cohort.scan(index)
        with about(f"the scan from {cohort.members[index].source}"):
            for name in arm.contrasts:
                if isinstance(name, str) and not scan.contrasts:
                    raise InputError(f"it has no contrast named '{name}'. Give an index.")
            for grid in grids:
                most_coils = max(most_coils, grid.check(scan))
    no_maps = isinstance(arm.reconstruction, TransformerForm | InterpolationSettings | None)
    if most_coils > 1 and (not no_maps or arm.learns_for_image):
        begun = starts[-1]
        if isinstance(arm.sampling, Learned | Loupe):  # which keep the centre, if they can
            begun = begun.with_lines(centre(begun.available_lines, len(begun.lines)))
        for part in begun.parts:
            check_centre(torch.from_numpy(part.coordinates))


def _given(settings: Settings | None) -> dict[str, object]:
    """The keys that it states, even those that a dump leaves out."""
    stated = dict(settings).items() if settings else {}.items()
    return {
        k: v for k, v in stated if settings and k in settings.model_fields_set and v is not None
    }
