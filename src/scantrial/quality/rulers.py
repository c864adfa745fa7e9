"""Making a ruler for a kind of scan."""

from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from scantrial.base.errors import InputError, about
from scantrial.base.files import PathLike, owning
from scantrial.data.formats import read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan
from scantrial.quality.model import QualityModel
from scantrial.quality.ruler import LEVELS, Ruler, check_pass_level, write_slice
from scantrial.quality.versions import noise_to_reach

TOP_DB, STEP_DB = 30.0, 3.0
_LEAST_DB, _LEAST_STEP_DB = 4.0, 1.0


def make_ruler(
    source: Scan | PathLike,
    out: PathLike,
    *,
    slice_index: int | None = None,
    pass_level: int | None = None,
    force: bool = False,
    **options: Unpack[ReadOptions],
) -> Ruler:
    """Make a ruler in the folder `out` from one slice of a clean scan, for use with any model.

    The top level is that slice, or 30 dB if it is cleaner. The rest are 3 dB apart, or closer where
    they would end below 4 dB.

    Args:
        slice_index: from 0. By default, the middle one of those with anatomy.
        pass_level: the least acceptable level, 1 to 7. By default, 4.
    """
    folder, model = Path(out), QualityModel.load()
    if pass_level is not None:
        check_pass_level(pass_level)
    if (folder / Ruler.FILE).exists() and not force:
        raise InputError(
            f"{out} holds a ruler. Choose another name, or pass --force to replace it."
        )
    scan = source if isinstance(source, Scan) else read_scan(source, **options)
    with about("The scan" if isinstance(source, Scan) else source):
        volume = torch.from_numpy(scan.image()[:, 0, 0])
        scores = model.measure(volume).scores
        usable = scores.isfinite().nonzero()[:, 0].tolist()
        index = usable[len(usable) // 2] if slice_index is None and usable else slice_index or 0
        if index not in usable:
            raise InputError(f"it has no anatomy on a slice {index}. Choose another slice or scan.")
        own_db = float(scores[index])
        if own_db < _LEAST_DB + (LEVELS - 1) * _LEAST_STEP_DB:
            raise InputError(
                f"at {own_db:.0f} dB it is too noisy for a ruler. Give a cleaner scan."
            )
    with owning(folder, Ruler.KIND, force):
        return write_ruler(folder, volume[index], own_db, model, pass_level)


def write_ruler(
    folder: Path,
    image: Tensor,
    own_db: float,
    model: QualityModel,
    pass_level: int | None = None,
    top_db: float = TOP_DB,
) -> Ruler:
    """Write the ruler of an `image` whose SNR is `own_db`, and give it to the model."""
    top = min(own_db, top_db)
    snr_db = np.linspace(max(top - STEP_DB * (LEVELS - 1), _LEAST_DB), top, LEVELS).tolist()
    unscored = Ruler(
        snr_db=snr_db,
        noise=noise_to_reach(snr_db, own_db),
        scores=snr_db,
        scored_by="",
        pass_level=pass_level or LEVELS // 2,
        chosen=pass_level is not None,
    )
    write_slice(folder, image)
    model.use_ruler(folder, unscored)
    model.ruler.write(folder)
    return model.ruler
