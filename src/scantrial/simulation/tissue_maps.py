"""How much of each tissue a scan's voxels hold, so that another sequence can be simulated on it.

Amounts are (slices, tissues, rows, columns), in the order of `TISSUES`. Pure white matter has an
amount equal to its signal, in units of the scan's tissue level.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from scantrial.data.scan import Scan
from scantrial.physics.anatomy import brain_fraction
from scantrial.physics.constants import GAMMA_HZ_T
from scantrial.physics.noise import tissue_level
from scantrial.physics.resampling import apply_along_axes, sinc_matrix
from scantrial.physics.thick_slices import slice_profile
from scantrial.protocol.compatibility import locate_images
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.slice_pulses import SlicePulses
from scantrial.protocol.tissues import CSF, FAT, GREY, LESION, TISSUES, WHITE
from scantrial.simulation import image_formation
from scantrial.simulation.low_field import scanner_stack

_MAP_NAMES = {name: name for name in TISSUES} | {"scalp": "fat"}
# Under a FLAIR, a lesion with the standard properties is this many times as bright as white matter.
_FLAIR_LESION_SIGNAL = 1.88
_PROFILE_EDGE = 0.13  # the SD of the edges of the excited slice, as a fraction of its thickness
_MIN_SIGNAL = 0.02  # of white matter's. A darker tissue's amount cannot be told from its signal.
# Outside the brain, a voxel turns from muscle and skin to fat between these tissue levels.
_FAT_LEVELS = (0.5, 1.0)


def has_tissue_maps(names: Sequence[str], protocol: Protocol) -> bool:
    """Whether a scan with maps of these tissues is simulated from them, and not from its image.

    An empirical scanner's noise is part of its images, so it never is.
    """
    return "white" in names and set(names) <= _MAP_NAMES.keys() and not protocol.scanner.empirical


def amounts_from_maps(scan: Scan, protocol: Protocol) -> Tensor:
    """Return the amounts on the protocol's voxels, from a FLAIR-like scan's own tissue maps.

    Each lesion's amount is scaled so that a FLAIR shows it as brightly as the scan's image does.
    """
    contrasts, frames = locate_images(protocol, scan)
    image = scan.image()[:, contrasts[0], frames[0]]
    image /= tissue_level(image) or 1
    fractions = np.zeros((len(TISSUES), *image.shape), np.float32)
    for name, fraction in scan.tissues.items():
        fractions[TISSUES.index(_MAP_NAMES[name])] += fraction
    design = fractions.reshape(len(TISSUES), -1)
    brightness = np.linalg.lstsq(design @ design.T, design @ image.ravel(), rcond=1e-6)[0]
    lesions, _ = ndimage.label(fractions[LESION] > 0.05)
    brightness[LESION] = 0
    unexplained = image - np.tensordot(brightness, fractions, 1)
    moments = [fractions[LESION] * values for values in (unexplained, fractions[LESION])]
    signal, volume = (np.bincount(lesions.ravel(), moment.ravel()) for moment in moments)
    gains = signal / volume.clip(1e-6) / (_FLAIR_LESION_SIGNAL * brightness[WHITE] or 1)
    gains[0] = 1 / _FLAIR_LESION_SIGNAL  # The faint rims count as white matter would.
    fractions[LESION] *= gains.clip(0)[lesions]

    return _on_protocol_voxels(torch.from_numpy(fractions * brightness[WHITE]), scan, protocol)


def _on_protocol_voxels(maps: Tensor, scan: Scan, protocol: Protocol) -> Tensor:
    """Resample maps (tissues, slices, rows, columns), which have no slice profile of their own.

    Each slice sees a little of its neighbours, and fat's is displaced by its chemical shift.
    """
    stack = scanner_stack(protocol, scan)
    pulses = SlicePulses(protocol.sequence, protocol.readout, protocol.field_t)
    width = (stack.spacing_mm - stack.gap_mm) / stack.source_mm
    edge_sd = 0 if protocol.sequence.slab else _PROFILE_EDGE * width
    down, across = map(sinc_matrix, maps.shape[2:], protocol.matrix)
    voxel_mm = (*np.divide(protocol.readout.fov_mm, protocol.matrix), stack.spacing_mm)
    amounts = []
    for tissue, volume in zip(protocol.tissues, maps, strict=True):
        shift_hz = tissue.shift_ppm * 1e-6 * GAMMA_HZ_T * (protocol.field_t or 0)
        shift_mm = 0 if protocol.sequence.slab else 1000 * shift_hz / pulses.excitation.slice_hz_m
        centres = stack.centres - shift_mm / stack.source_mm
        profile = slice_profile(stack.source_count, centres, width, edge_sd)
        resampled = apply_along_axes(volume, profile, down, across)
        amounts.append(image_formation.blurred(resampled, protocol.scanner.blur_mm, voxel_mm))
    return torch.stack(amounts, dim=1)[stack.covering]


def amounts_from_image(
    images: Tensor, pixel_mm: Sequence[float], signals: Sequence[float]
) -> Tensor:
    """Share out each voxel's signal among the tissues, by its place and its brightness.

    Within the brain, a voxel is a mix of the two tissues whose signals lie on either side of its
    own. So no segmentation is needed, and none can leave a trace. The amounts times `signals` add
    up to the image again.

    Args:
        images: (slices, rows, columns) magnitudes, in units of the tissue level.
        signals: each tissue's in those images, relative to white matter's.
    """
    signals = np.copysign(np.maximum(np.abs(signals), _MIN_SIGNAL), signals).tolist()
    # The tissue level lies between white and grey matter.
    white_level = abs(signals[GREY]) ** -0.5
    brain = torch.from_numpy(brain_fraction(images.numpy(), tuple(pixel_mm)))
    amounts = images.new_zeros(len(TISSUES), *images.shape)
    darkest_first = sorted((WHITE, GREY, CSF, LESION), key=lambda tissue: abs(signals[tissue]))
    knots = [0, *(white_level * abs(signals[tissue]) for tissue in darkest_first)]
    steps = [((images - low) / max(high - low, 1e-6)).clamp_(0, 1) for low, high in pairwise(knots)]
    for rank, tissue in enumerate(darkest_first):
        is_brightest = rank == len(darkest_first) - 1
        beyond = (images / knots[-1] - 1).clamp_(min=0) if is_brightest else -steps[rank + 1]
        amounts[tissue] = brain * (steps[rank] + beyond) * np.sign(signals[tissue]) * white_level
    low, high = _FAT_LEVELS
    outside, fat_share = (1 - brain) * images, ((images - low) / (high - low)).clamp_(0, 1)
    amounts[FAT] = outside * fat_share / signals[FAT]
    amounts[WHITE] += outside * (1 - fat_share)
    return amounts.transpose(0, 1)
