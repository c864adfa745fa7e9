"""The page that judges a fitted scanner, and sets its images beside real ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from scantrial.protocol.scanner import CONTRAST_KNOTS, Scanner
from scantrial.report.page import data_url, embed_figure, plot_style, render
from scantrial.report.scanner_fit import FIT_VERDICTS, ByImage, PairComparison, ScannerFit
from scantrial.report.slice_pictures import encode_slice

PAGE_MARK = "<title>A fitted scanner</title>"  # tells this page from a file of the user's
_MAX_PAIRS_SHOWN = 12
_LABELS = ByImage("High field", "Simulated", "Real low field")
_COLOURS = ByImage("#667085", "#E69F00", "#0072B2")
_PLOT_INCHES = (3.3, 2.8)  # Each plot is a file of its own, so that a narrow page can stack them.


class _PairPanel(NamedTuple):
    """A pair's three slices, by their labels, and its histograms, all as data URLs."""

    pictures: dict[str, str]
    histogram: str


def render_scanner_page(fit: ScannerFit, comparisons: Sequence[PairComparison]) -> str:
    """Return the page's HTML. `comparisons` are in the order of `fit.pairs`."""
    worst_first = sorted(
        zip(fit.pairs, comparisons, strict=True),
        key=lambda pair: FIT_VERDICTS.index(pair[0].verdict),
    )
    with plot_style():
        return render(
            "scanner.html",
            fit=fit,
            pairs=[verdict for verdict, _ in worst_first],
            panels=[_draw_pair(pair) for _, pair in worst_first[:_MAX_PAIRS_SHOWN]],
            contrast_plot=embed_figure(_plot_contrast(fit.scanner)),
            spectrum_plot=embed_figure(_plot_spectra(comparisons)),
            entropy_plot=embed_figure(_plot_entropy(comparisons)),
        )


def _plot_entropy(pairs: Sequence[PairComparison]) -> Figure:
    figure = Figure(figsize=_PLOT_INCHES)
    axes = figure.subplots()
    for pair in pairs:
        axes.plot(pair.entropy, color="#c5cbd6", linewidth=1, zorder=0)
        axes.scatter(range(3), pair.entropy, color=_COLOURS)
    axes.set_xticks(range(3), ["High field", "Simulated", "Real"])
    axes.set(ylabel="Gradient entropy, bits", xlim=(-0.4, 2.4))
    return figure


def _plot_spectra(pairs: Sequence[PairComparison]) -> Figure:
    figure = Figure(figsize=_PLOT_INCHES)
    axes = figure.subplots()
    mean_spectra_db = np.mean([pair.spectra_db for pair in pairs], axis=0)
    for spectrum_db, label, colour in zip(mean_spectra_db, _LABELS, _COLOURS, strict=True):
        axes.plot(pairs[0].frequencies, spectrum_db, color=colour, label=label)
    axes.set(xlabel="Spatial frequency, cycles/mm", ylabel="Power, dB")
    axes.legend(fontsize=9)
    return figure


def _plot_contrast(scanner: Scanner) -> Figure:
    figure = Figure(figsize=_PLOT_INCHES)
    axes = figure.subplots()
    contrast = scanner.contrast or CONTRAST_KNOTS
    axes.plot(CONTRAST_KNOTS, CONTRAST_KNOTS, ":", color=_COLOURS.high_field, label="Unchanged")
    axes.plot(CONTRAST_KNOTS, contrast, "o-", color=_COLOURS.simulated, label=_LABELS.simulated)
    axes.set(xlabel="Intensity at high field", ylabel="Intensity at low field")
    axes.legend(fontsize=9)
    return figure


def _draw_pair(pair: PairComparison) -> _PairPanel:
    """Draw the three images under one window, and their histograms."""
    white = max(float(np.percentile(pair.brain_values.real, 99.5)), 1.7)
    figure = Figure(figsize=(2.2, 2.4))
    axes = figure.subplots()
    pictures = {}
    for image, values, label, colour in zip(
        pair.middle_slices, pair.brain_values, _LABELS, _COLOURS, strict=True
    ):
        picture = encode_slice(image, pair.affine, oriented=pair.oriented, white=white)
        pictures[label] = data_url(picture, "jpeg")
        axes.hist(
            values, bins=70, range=(0, 1.15 * white), density=True, histtype="step", color=colour
        )
    axes.set(yticks=[], xlabel="Intensity in the brain")
    return _PairPanel(pictures, embed_figure(figure))
