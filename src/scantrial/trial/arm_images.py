"""Writing each arm's images of a cohort as NIfTI or DICOM. This is `scantrial images`."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scantrial.base.errors import InputError, prefix_errors, suggest
from scantrial.base.files import PathLike, check_output, lock_output_folder
from scantrial.base.progress import Progress
from scantrial.base.tables import write_table
from scantrial.data.cohort import Cohort
from scantrial.data.formats.dicom_writer import write_dicom_series
from scantrial.data.identity import was_seen
from scantrial.data.loader import PreparedScan
from scantrial.data.scan import Scan
from scantrial.external.volume import write_voxels
from scantrial.models.checks.input_check import CheckedScan
from scantrial.models.imaging import prefetching_images, reconstruct_slices
from scantrial.models.model import Model
from scantrial.simulation.lesions import Fading, fade_lesions
from scantrial.simulation.preparation import prepare
from scantrial.simulation.volumes import affine_or_nominal, to_scan_images, to_volumes
from scantrial.trial.run import Run

INDEX_FILE = "images.csv"


def write_images(
    run: Run | PathLike,
    cohort: Cohort | PathLike,
    out: PathLike,
    *,
    arms: Sequence[str] = (),
    dicom: bool = False,
    force: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """Write a cohort's scans as each of a run's arms images them, for other programs.

    The images have their scan's grid, position and units. They go to `images/ARM/` in `out`, and
    any masks to `masks/`. Files are numbered, and `images.csv` says whose each is.

    Args:
        arms: those to write. By default, all are.
        dicom: write a DICOM series for each scan and contrast, in place of a NIfTI file.
        force: allow earlier images to be replaced, or a folder that holds other files.
        progress: show a progress bar.

    Returns:
        The table of `images.csv`: each image's `arm`, `patient`, `scan`, `contrast`, `image` and
        `mask`, and as `seen` whether the model that made it was fitted to that scan.

    Example:
        >>> write_images("runs/mine", "cohorts/mine", "images", arms=["short"])  # doctest: +SKIP
    """
    run = run if isinstance(run, Run) else Run(run)
    cohort, folder = cohort if isinstance(cohort, Cohort) else Cohort(cohort), Path(out)
    for arm in arms:
        if arm not in run.results.arms:
            raise InputError(f"{run.folder} has no arm '{arm}'. {suggest(arm, run.results.arms)}")
    arms = list(dict.fromkeys(arms or run.results.arms))
    check_output(folder / INDEX_FILE, force)
    rows, bar = [], Progress(len(arms) * len(cohort), progress)
    with lock_output_folder(folder, "image-set", force), bar.showing():
        masks = [_write_mask(cohort, index, folder) for index in range(len(cohort))]
        for arm in arms:
            bar.begin(f"Imaging {len(cohort)} scans as {arm}")
            for index, images, is_seen in _image_cohort(run, arm, cohort):
                member, scan = cohort.members[index], cohort.scan(index)
                for contrast in range(images.shape[1]):
                    name = f"images/{arm}/{_name(index)}_{contrast:04d}{'' if dicom else '.nii.gz'}"
                    if dicom:
                        _write_series(folder / name, images[:, contrast], scan, arm)
                    else:
                        _write_nifti(folder / name, images[:, contrast], scan)
                    file_row = contrast, name, masks[index], int(is_seen)
                    rows.append((arm, member.patient, member.visit, *file_row))
                bar.advance()
        columns = ["arm", "patient", "scan", "contrast", "image", "mask", "seen"]
        table = pd.DataFrame(rows, columns=columns).sort_values("image", ignore_index=True)
        write_table(folder / INDEX_FILE, table)
    return table


def _image_cohort(
    run: Run, arm: str, cohort: Cohort
) -> Iterator[tuple[int, NDArray[np.float32], bool]]:
    """Yield each member, its (slices, contrasts, frames, rows, columns), and whether it was seen.

    A scan is imaged by the deployed model, or else by the fold's that was not fitted to it.
    """
    study, deployed = run.results.study, run.model(arm)
    contrast = study["arms"][arm].get("lesion_contrast", 1)
    fading = Fading(contrast, study.get("sham_edits", True)) if contrast < 1 else None
    folds = map(Model.load, sorted(run.folder.glob(f"models/{arm}/folds/*[0-9]")))
    remaining = list(range(len(cohort)))
    for model in chain([deployed], folds):
        unseen = [i for i in remaining if not was_seen(cohort.members[i], model.card.seen)]
        yield from ((*pair, False) for pair in _image_members(model, cohort, unseen, fading))
        remaining = sorted(set(remaining) - set(unseen))
    yield from ((*pair, True) for pair in _image_members(deployed, cohort, remaining, fading))


def _image_members(
    model: Model, cohort: Cohort, members: Sequence[int], fading: Fading | None
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """The head is kept still, so that the masks line up."""
    protocol = model.card.protocol.without_motion()

    def load(index: int) -> tuple[CheckedScan, PreparedScan]:
        scan, segmentation = cohort.scan(index), cohort.segmentation(index)
        with prefix_errors(f"{cohort.folder}: the scan from {cohort.members[index].source}"):
            if fading and segmentation is not None:
                scan = fade_lesions(scan, segmentation, protocol, fading)
            checked = model.check(scan)
            return checked, prepare(checked.scan, protocol, checked.as_acquired)

    scans = (prepared for _, prepared in map(load, members))
    with prefetching_images(model.reconstruction, scans, [protocol]):
        for index in members:
            checked, prepared = load(index)
            images, _ = reconstruct_slices(model.reconstruction, prepared, protocol)
            on_grid = to_scan_images(images, protocol, checked.scan)
            yield index, checked.reorientation.restore_images(on_grid)


def _name(index: int) -> str:
    return f"scan{index:05d}"


def _write_mask(cohort: Cohort, index: int, folder: Path) -> str | None:
    if (segmentation := cohort.segmentation(index)) is None:
        return None
    name = f"masks/{_name(index)}.nii.gz"
    _write_nifti(folder / name, segmentation.clip(min=0), cohort.scan(index))
    return name


def _write_nifti(path: Path, images: NDArray[Any], scan: Scan) -> None:
    """Write (slices, frames, rows, columns), with any frames along the fourth axis."""
    frames = to_volumes(images[:, None], scan)
    voxels = np.stack([frame.voxels[0] for frame in frames], axis=-1)
    write_voxels(path, voxels if len(frames) > 1 else voxels[..., 0], frames[0].grid.affine)


def _write_series(folder: Path, images: NDArray[np.float32], scan: Scan, arm: str) -> None:
    for earlier in folder.glob(f"{'[0-9]' * 5}.dcm"):  # An earlier series may have been longer.
        earlier.unlink()
    volume = images.transpose(2, 3, 0, 1)
    write_dicom_series(folder, volume, affine_or_nominal(scan), f"Simulated, for research: {arm}")
