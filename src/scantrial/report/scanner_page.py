"""The page that sets a fitted scanner's images beside real ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from pydantic import BaseModel

from scantrial.protocol.scanner import CONTRAST_KNOTS, Scanner
from scantrial.report.page import embedded, plot_style, render

PAGE_MARK = "<title>A fitted scanner</title>"  # tells this page from a file of the user's
_LABELS = ("High field", "Simulated", "Real low field")
_COLOURS = ("#667085", "#E69F00", "#0072B2")
_MOST_PICTURES = 12


class Triple(NamedTuple):
    high: Any
    simulated: Any
    real: Any


@dataclass(frozen=True)
class PairExhibit:
    """One pair under a scanner that was fitted without it. The brain's mean intensity is 1."""

    pictures: Triple
    values: Triple
    spectra_db: Triple
    entropy: Triple
    frequencies: NDArray[np.float64]
    aspect: float
    correlation: float
    correlation_of_blur: float


class Agreement(BaseModel):
    """Means over patients, within the brain, each against the real low-field image.

    Attributes:
        entropy_gap_closed: the share of the high field's gap in gradient entropy that is gone.
        spectrum_db_high, spectrum_db_simulated: the mean distance between power spectra.
        correlation: of the simulation before noise; `correlation_of_blur`, of the best blur alone.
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


def scanner_page(
    scanner: Scanner, agreement: Agreement, left_out: bool, pairs: Sequence[PairExhibit]
) -> str:
    with plot_style():
        return render(
            "scanner.html",
            scanner=scanner,
            found=agreement,
            left_out=left_out,
            pairs=pairs,
            overview=embedded(_overview(scanner, pairs)),
            pictures=[embedded(_pictures(pair), True) for pair in pairs[:_MOST_PICTURES]],
        )


def _overview(scanner: Scanner, pairs: Sequence[PairExhibit]) -> Figure:
    figure = Figure(figsize=(9, 3.1))
    entropy, spectra, curve = figure.subplots(1, 3, width_ratios=(1, 1.3, 1))
    for pair in pairs:
        entropy.plot(pair.entropy, color="#c5cbd6", linewidth=1, zorder=0)
        entropy.scatter(range(3), pair.entropy, color=_COLOURS)
    entropy.set_xticks(range(3), ["High", "Simulated", "Real"])
    entropy.set(ylabel="Gradient entropy, bits", xlim=(-0.4, 2.4))
    means = np.mean([pair.spectra_db for pair in pairs], axis=0)
    for mean, label, colour in zip(means, _LABELS, _COLOURS, strict=True):
        spectra.plot(pairs[0].frequencies, mean, color=colour, label=label)
    spectra.set(xlabel="Cycles/mm", ylabel="Power, dB")
    spectra.legend(fontsize=9)
    curve.plot(CONTRAST_KNOTS, CONTRAST_KNOTS, color=_COLOURS[0], linestyle=":")
    curve.plot(CONTRAST_KNOTS, scanner.contrast or CONTRAST_KNOTS, "o-", color=_COLOURS[1])
    curve.set(xlabel="Intensity at high field", ylabel="Intensity at low field")
    return figure


def _pictures(pair: PairExhibit) -> Figure:
    figure = Figure(figsize=(9, 2.9))
    *panels, histogram = figure.subplots(1, 4)
    top = max(np.percentile(pair.values.real, 99.5), 1.7)
    parts = zip(panels, pair.pictures, pair.values, _LABELS, _COLOURS, strict=True)
    for axes, picture, values, label, colour in parts:
        axes.imshow(picture, cmap="gray", vmin=0, vmax=top, aspect=pair.aspect)
        axes.set_title(label, color=colour)
        axes.set_axis_off()
        histogram.hist(
            values, 70, range=(0, 1.15 * top), density=True, histtype="step", color=colour
        )
    histogram.set(yticks=[], xlabel="Intensity in the brain")
    return figure
