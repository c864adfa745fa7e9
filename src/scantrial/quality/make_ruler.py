"""Makes a ruler for one kind of scan. This is `scantrial quality ruler`."""

from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import PathLike, lock_output_folder
from scantrial.data.formats import read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan
from scantrial.quality.model import QualityModel
from scantrial.quality.ruler import LEVELS, Ruler, check_pass_level, write_slice
from scantrial.quality.versions import noise_sds_for_snr

MAX_SNR_DB = 30.0
LEVEL_STEP_DB = 3.0
_MIN_SNR_DB = 4.0
_MIN_LEVEL_STEP_DB = 1.0


def make_ruler(
    source: Scan | PathLike,
    out: PathLike,
    *,
    slice_index: int | None = None,
    pass_level: int | None = None,
    force: bool = False,
    **options: Unpack[ReadOptions],
) -> Ruler:
    """Make a ruler from one slice of a clean scan, for use with any quality model.

    The top level is that slice, or 30 dB if the slice is cleaner. The other levels are 3 dB apart,
    or closer if they would otherwise end below 4 dB.

    Args:
        source: a clean scan of the kind that is to be judged, or its file.
        out: the folder to write the ruler to.
        slice_index: counts from 0. By default, it is the middle of the slices with anatomy.
        pass_level: the least acceptable level, from 1 to 7. By default, it is 4.
        force: whether to replace a ruler that is already in `out`.
        options: how to read the file, as for `read_scan`.

    Example:
        >>> ruler = make_ruler("scan.nii.gz", "rulers/knee")
        >>> gate = QualityModel.load(ruler="rulers/knee")
    """
    folder, model = Path(out), QualityModel.load()
    if pass_level is not None:
        check_pass_level(pass_level)
    if (folder / Ruler.FILE).exists() and not force:
        raise InputError(
            f"{out} already holds a ruler. Choose another folder, or pass --force to replace it."
        )
    scan = source if isinstance(source, Scan) else read_scan(source, **options)
    with prefix_errors("The scan" if isinstance(source, Scan) else source):
        volume = torch.from_numpy(scan.image()[:, 0, 0])
        scores = model.measure(volume).scores
        with_anatomy = scores.isfinite().nonzero()[:, 0].tolist()
        if slice_index is None:
            slice_index = with_anatomy[len(with_anatomy) // 2] if with_anatomy else 0
        if slice_index not in with_anatomy:
            raise InputError(
                f"slice {slice_index} does not exist or shows no anatomy. Choose another with "
                "--slice, which counts from 0, or give another scan."
            )
        snr_db = float(scores[slice_index])
        min_snr_db = _MIN_SNR_DB + (LEVELS - 1) * _MIN_LEVEL_STEP_DB
        if snr_db < min_snr_db:
            raise InputError(
                f"slice {slice_index} is too noisy for a ruler, with an SNR of {snr_db:.1f} dB. "
                f"Give a scan of at least {min_snr_db:.0f} dB."
            )
    with lock_output_folder(folder, Ruler.KIND, force):
        return write_ruler(folder, volume[slice_index], snr_db, model, pass_level)


def write_ruler(
    folder: Path,
    image: Tensor,
    image_snr_db: float,
    model: QualityModel,
    pass_level: int | None = None,
    max_snr_db: float = MAX_SNR_DB,
) -> Ruler:
    """Write the ruler of an image, and make the model use it.

    Args:
        folder: the ruler's folder.
        image: (rows, columns) magnitudes.
        image_snr_db: the SNR of the image as it is.
        model: scores the levels.
        pass_level: the least acceptable level, if a person chose one.
        max_snr_db: the SNR of the top level, unless the image is noisier.
    """
    top_db = min(image_snr_db, max_snr_db)
    bottom_db = max(top_db - LEVEL_STEP_DB * (LEVELS - 1), _MIN_SNR_DB)
    snrs_db = np.linspace(bottom_db, top_db, LEVELS).tolist()
    unscored = Ruler(
        snr_db=snrs_db,
        noise=noise_sds_for_snr(snrs_db, image_snr_db),
        scores=snrs_db,
        scored_by="",
        pass_level=pass_level or LEVELS // 2,
        chosen=pass_level is not None,
    )
    write_slice(folder, image)
    model.use_ruler(folder, unscored)
    model.ruler.write(folder)
    return model.ruler
