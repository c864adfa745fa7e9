"""Says in words which rule gave a scan its quality verdict, and which of its slices is worst."""

from scantrial.report.quality import Assessment, SliceQuality


def explain_verdict(scan: Assessment) -> str:
    """Return the rule behind a scan's verdict. A result of release 0.3.0 holds only its reason."""
    reason = f", for {scan.reason}" if scan.reason else ""
    return scan.explanation or f"Its quality verdict is {scan.verdict}{reason}."


def find_worst_slice(scan: Assessment) -> int:
    """Return the index of the slice that best shows the reason for a scan's verdict.

    That is the middle one of the slices with its artefact, or else the worst by the score that
    gave the verdict. If no slice has anatomy, it is the middle of the stack.
    """
    for artefact, indices in scan.artefacts.items():
        if artefact == scan.reason and indices:
            return indices[len(indices) // 2]
    if not scan.slices:
        return len(scan.left_out) // 2

    def badness(quality: SliceQuality) -> tuple[float, ...]:
        if scan.reason == "motion":
            return (-quality.motion,)
        return (quality.score,) if scan.reason == "noise" else quality.rank

    return min(scan.slices, key=badness).slice


def format_apart(min_decimals: int, *values: float) -> list[str]:
    """Format numbers with enough decimals that a score does not look equal to its limit."""
    for decimals in range(min_decimals, min_decimals + 4):
        texts = [f"{value:.{decimals}f}" for value in values]
        if len(set(texts)) == len(set(values)):
            break
    return texts
