"""Low-field simulation: a whole scan with another scanner's contrast, slices and resolution."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.data.scan import Scan
from scantrial.physics.anatomy import brain_fraction
from scantrial.physics.noise import tissue_level
from scantrial.physics.relaxation import Relaxation, steady_state_signal
from scantrial.physics.simulation import content_seed
from scantrial.protocol.compatibility import locate_images
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.sequence import PulseSequence
from scantrial.simulation import image_formation
from scantrial.simulation.image_formation import NOMINAL_VOXEL_MM, SliceStack


def scanner_stack(protocol: Protocol, scan: Scan) -> SliceStack:
    """Return where the scanner's slices lie within the scan's."""
    source_mm = (scan.voxel_mm or NOMINAL_VOXEL_MM)[2]
    return SliceStack.of(protocol.scanner, scan.slices, source_mm, protocol.sequence.gap_mm)


def uses_tissues(protocol: Protocol, scan: Scan) -> bool:
    """Whether the contrast comes from tissue maps and relaxation times.

    The maps are of one moment, and one sequence gives one contrast, so they serve a single image.
    """
    has_times = image_formation.reference_tissue(scan.tissues, protocol.scanner.relaxation)
    return bool(has_times) and len(protocol.masks) == 1


def simulate_low_field(scan: Scan, protocol: Protocol, seed: int | None = 0) -> Scan:
    """Return a one-coil scan of just the protocol's contrasts and frames, in units of tissue.

    It keeps the source's slices, so that labels and predictions need no mapping: a thick slice is
    repeated for each source slice that it covers. Thermal noise is added later, to the samples.

    Args:
        seed: with the scan's content, it decides an empirical scanner's noise. None gives none.
    """
    stack, shape = scanner_stack(protocol, scan), protocol.matrix
    scale = np.divide(scan.image_shape, shape)
    voxel_mm = (*(scale * (scan.voxel_mm or NOMINAL_VOXEL_MM)[:2]).tolist(), stack.spacing_mm)
    tissues = {name: torch.from_numpy(np.array(maps, "f4")) for name, maps in scan.tissues.items()}
    contrasts, frames = locate_images(protocol, scan)
    magnitudes = torch.from_numpy(scan.image())
    images = torch.empty(len(stack.centres), len(contrasts), len(frames), *shape)
    for number, (contrast, frame) in enumerate(np.ndindex(images.shape[1:3])):
        # A cine's frames share one level, or their brightness would flicker.
        level = tissue_level(magnitudes[:, contrasts[contrast], frames[0]].numpy()) or 1
        volume = magnitudes[:, contrasts[contrast], frames[frame]] / level
        if from_tissues := not protocol.signal_model and uses_tissues(protocol, scan):
            volume = _contrast_from_relaxation(protocol, volume, tissues)
        images[:, contrast, frame] = _image_volume(
            volume, protocol, stack, voxel_mm, from_tissues, None if seed is None else seed + number
        )
    simulated = Scan.from_image(images.numpy(), _resampled_affine(scan, shape))
    resampled_tissues = {
        name: image_formation.resample_to_scanner(maps, stack, shape).clamp(0, 1).half().numpy()
        for name, maps in tissues.items()
    }
    return replace(
        simulated,
        kspace=simulated.kspace[stack.covering],
        acquired=np.ones(shape[1], bool),
        oriented=scan.oriented and scan.affine is not None,
        format=scan.format,
        tissues={name: maps[stack.covering] for name, maps in resampled_tissues.items()},
    )


def _image_volume(
    volume: Tensor,
    protocol: Protocol,
    stack: SliceStack,
    voxel_mm: tuple[float, ...],
    has_final_contrast: bool,
    seed: int | None,
) -> Tensor:
    """Return the scanner's magnitudes (its slices, *matrix) from the source's volume."""
    scanner = protocol.scanner
    images = image_formation.resample_to_scanner(volume, stack, protocol.matrix, scanner.slice_edge)
    if not volume.max() > 0:
        return torch.zeros_like(images)
    if has_final_contrast:  # The tissue maps gave the contrast, but the coil still shades it.
        scanner = scanner.model_copy(update={"contrast": ()})
    if scanner.contrast or any(scanner.shading):
        brain = torch.from_numpy(brain_fraction(images.numpy(), voxel_mm))
        images = image_formation.apply_contrast(images, scanner, brain, voxel_mm)
    if not scanner.empirical:
        return image_formation.blurred(images, scanner.blur_mm, voxel_mm).abs()
    noise_seed = content_seed(volume[len(volume) // 2]) + (seed or 0)
    fields = image_formation.noise_fields(images.shape, noise_seed)
    fields = torch.zeros_like(fields) if seed is None else fields
    return image_formation.apply_empirical_noise(images, scanner, voxel_mm, fields).abs()


def _resampled_affine(scan: Scan, shape: tuple[int, int]) -> NDArray[np.float64]:
    """Return the affine of the same field of view on another matrix."""
    scale = np.divide(scan.image_shape, shape)
    to_source_pixels = np.diag([*scale, 1, 1])
    to_source_pixels[:2, 3] = np.array(scan.image_shape) // 2 - scale * (np.array(shape) // 2)
    affine = np.diag([*NOMINAL_VOXEL_MM, 1]) if scan.affine is None else scan.affine
    return affine @ to_source_pixels


def _contrast_from_relaxation(
    protocol: Protocol, volume: Tensor, tissues: Mapping[str, Tensor]
) -> Tensor:
    """Return the volume in units of white matter under the sequence that the SNR is stated for."""
    relaxation, played = protocol.scanner.relaxation, protocol.sequence
    stated = protocol.scanner.sequence

    def tissue_signal(sequence: PulseSequence, tissue: Relaxation) -> float:
        tr_ms, te_ms = sequence.tr_ms or 0, sequence.te_ms or 0
        return steady_state_signal(tissue, tr_ms, te_ms, sequence.ti_ms, sequence.flip)

    anchor = relaxation[image_formation.reference_tissue(tissues, relaxation)]
    unit = abs(
        tissue_signal(stated if stated and stated.tr_ms and stated.te_ms else played, anchor)
    )
    return image_formation.synthesise_contrast(
        volume, tissues, relaxation, lambda tissue: tissue_signal(played, tissue) / (unit or 1)
    )
