"""Records what a trained model's protocol ordinarily scores, on some of a study's full scans."""

import math
import statistics
from collections.abc import Iterable

import torch
from torch import Tensor

from scantrial.data.loader import PreparedScan, evenly_spaced, load_source
from scantrial.data.scan import Scan
from scantrial.models.model import Model
from scantrial.models.quality_baseline import QualityBaseline
from scantrial.physics.fourier import fourier_resample
from scantrial.protocol.protocol import Protocol
from scantrial.quality.baseline import fit_baseline
from scantrial.quality.kspace import survey_protocol
from scantrial.quality.model import QualityModel
from scantrial.quality.resolution import measure_edge_contrast
from scantrial.simulation.grids import to_protocol_pixels, to_scan_grid
from scantrial.simulation.tissue_signals import reference_images

_COMPARED_SLICES = 3


def fit_protocol_baseline(
    gate: QualityModel, model: Model, scans: Iterable[tuple[Scan, PreparedScan]]
) -> QualityBaseline | None:
    """Return the baseline of a model's images and samples, or None if they show no anatomy.

    Args:
        scans: each full scan, as it is and as `prepare` made it for the model's protocol.
    """
    protocol, volumes, edge_contrasts = model.card.protocol.without_motion(), [], []
    for scan, prepared in scans:
        images = model.reconstruct(prepared, protocol=protocol)[:, 0]
        edge_contrast = _measure_edge_contrast(images, scan, prepared, protocol)
        if not protocol.scanner.simulates_low_field:  # Then the images may still be oversampled.
            images = to_protocol_pixels(to_scan_grid(images, protocol, scan), protocol, scan)
        metrics = gate.measure(images, is_2d=not protocol.partitions)
        if metrics.scores.isfinite().any():
            volumes.append(metrics._replace(kspace=survey_protocol(prepared, protocol)))
        if math.isfinite(edge_contrast):
            edge_contrasts.append(edge_contrast)
    return fit_baseline(volumes, statistics.median(edge_contrasts or [1])) if volumes else None


def _measure_edge_contrast(
    images: Tensor, scan: Scan, prepared: PreparedScan, protocol: Protocol
) -> float:
    """Return the fraction of a scan's edge contrast that its images (slices, *matrix) keep."""
    margin = len(images) // 4
    indices = [margin + n for n in evenly_spaced(len(images) - 2 * margin, _COMPARED_SLICES)]
    sources = (load_source([one], protocol.matrix) for one in prepared.slices(indices))
    reference = torch.cat([reference_images(source, protocol)[:, 0, 0] for source in sources])
    edge_contrast = measure_edge_contrast(images[indices], reference.cpu())
    if protocol.scanner.simulates_low_field:  # That reference has the scanner's larger pixels too.
        original = torch.from_numpy(scan.image(indices)[:, 0, 0])
        coarse = to_scan_grid(fourier_resample(original, protocol.matrix), protocol, scan)
        edge_contrast *= measure_edge_contrast(coarse, original)
    return edge_contrast
