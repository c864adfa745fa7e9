"""The page that sets a fitted scanner's images beside real ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from pydantic import BaseModel

from scantrial.protocol.scanner import CONTRAST_KNOTS, Scanner
from scantrial.report.page import embed_figure, plot_style, render

PAGE_MARK = "<title>A fitted scanner</title>"  # tells this page from a file of the user's
_MAX_PAIRS_SHOWN = 12

_T = TypeVar("_T")


class ByImage(NamedTuple, Generic[_T]):
    """One value for each of the three images of a pair that are compared."""

    high_field: _T
    simulated: _T
    real: _T


_LABELS = ByImage("High field", "Simulated", "Real low field")
_COLOURS = ByImage("#667085", "#E69F00", "#0072B2")


@dataclass(frozen=True)
class PairComparison:
    """One pair's images and their statistics. Each image has a mean of 1 within the brain.

    Attributes:
        middle_slices: (rows, columns) images.
        brain_values: (voxels,) intensities.
        spectra_db: (bands,) the power at `frequencies`, which are in cycles/mm.
        entropy: the gradient entropy, in bits.
        correlation, correlation_of_blur: as in `ScannerAgreement`.
    """

    middle_slices: ByImage[NDArray[np.float32]]
    brain_values: ByImage[NDArray[np.float32]]
    spectra_db: ByImage[NDArray[np.float64]]
    entropy: ByImage[float]
    frequencies: NDArray[np.float64]
    pixel_aspect: float
    correlation: float
    correlation_of_blur: float


class ScannerAgreement(BaseModel):
    """How near the high-field and the simulated images are to the real low-field ones.

    Every figure is measured within the brain, and is a mean over patients.

    Attributes:
        entropy_high, entropy_simulated, entropy_real: the gradient entropy, in bits.
        entropy_gap_closed: the fraction of the high field's gap in entropy that is gone.
        entropy_p_high, entropy_p_simulated: paired t-tests against the real entropy.
        spectrum_db_high, spectrum_db_simulated: the mean distance from the real power spectrum.
        correlation: that of the simulation before noise.
        correlation_of_blur: that of the high-field image under the best plain blur.
    """

    patients: int
    entropy_high: float
    entropy_simulated: float
    entropy_real: float
    entropy_gap_closed: float | None
    entropy_p_high: float | None
    entropy_p_simulated: float | None
    spectrum_db_high: float
    spectrum_db_simulated: float
    correlation: float
    correlation_of_blur: float


def render_scanner_page(
    scanner: Scanner, agreement: ScannerAgreement, left_out: bool, pairs: Sequence[PairComparison]
) -> str:
    """Return the page's HTML. `left_out` says whether the pairs were cross-validated."""
    with plot_style():
        return render(
            "scanner.html",
            scanner=scanner,
            agreement=agreement,
            left_out=left_out,
            pairs=pairs,
            overview=embed_figure(_plot_overview(scanner, pairs)),
            pictures=[
                embed_figure(_plot_pair(pair), photographic=True)
                for pair in pairs[:_MAX_PAIRS_SHOWN]
            ],
        )


def _plot_overview(scanner: Scanner, pairs: Sequence[PairComparison]) -> Figure:
    """Plot each pair's gradient entropy, the mean power spectra and the contrast curve."""
    figure = Figure(figsize=(9, 3.1))
    entropy_axes, spectrum_axes, contrast_axes = figure.subplots(1, 3, width_ratios=(1, 1.3, 1))

    for pair in pairs:
        entropy_axes.plot(pair.entropy, color="#c5cbd6", linewidth=1, zorder=0)
        entropy_axes.scatter(range(3), pair.entropy, color=_COLOURS)
    entropy_axes.set_xticks(range(3), ["High", "Simulated", "Real"])
    entropy_axes.set(ylabel="Gradient entropy, bits", xlim=(-0.4, 2.4))

    mean_spectra_db = np.mean([pair.spectra_db for pair in pairs], axis=0)
    for spectrum_db, label, colour in zip(mean_spectra_db, _LABELS, _COLOURS, strict=True):
        spectrum_axes.plot(pairs[0].frequencies, spectrum_db, color=colour, label=label)
    spectrum_axes.set(xlabel="Cycles/mm", ylabel="Power, dB")
    spectrum_axes.legend(fontsize=9)

    contrast = scanner.contrast or CONTRAST_KNOTS
    contrast_axes.plot(CONTRAST_KNOTS, CONTRAST_KNOTS, color=_COLOURS.high_field, linestyle=":")
    contrast_axes.plot(CONTRAST_KNOTS, contrast, "o-", color=_COLOURS.simulated)
    contrast_axes.set(xlabel="Intensity at high field", ylabel="Intensity at low field")
    return figure


def _plot_pair(pair: PairComparison) -> Figure:
    """Plot the three images under one window, and their histograms."""
    figure = Figure(figsize=(9, 2.9))
    *image_axes, histogram_axes = figure.subplots(1, 4)
    white = max(float(np.percentile(pair.brain_values.real, 99.5)), 1.7)
    panels = zip(image_axes, pair.middle_slices, pair.brain_values, _LABELS, _COLOURS, strict=True)
    for axes, image, values, label, colour in panels:
        axes.imshow(image, cmap="gray", vmin=0, vmax=white, aspect=pair.pixel_aspect)
        axes.set_title(label, color=colour)
        axes.set_axis_off()
        histogram_axes.hist(
            values, bins=70, range=(0, 1.15 * white), density=True, histtype="step", color=colour
        )
    histogram_axes.set(yticks=[], xlabel="Intensity in the brain")
    return figure
