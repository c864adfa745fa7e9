"""Says in words which rule gave a scan its quality verdict, and which of its slices is worst."""

from collections import Counter

from scantrial.report.quality import Assessment, SliceQuality


def explain_verdict(scan: Assessment) -> str:
    """Return the rule behind a scan's verdict, with the scan's figures and the limits."""
    if recorded := getattr(scan, "explanation", ""):  # The gate's own words come first.
        return recorded
    if scan.artefacts:
        return f"{scan.describe_artefacts()}. An artefact in any slice fails the scan."
    if scan.reason == "no anatomy":
        return "No slice shows anatomy, so there is nothing to score."
    if scan.reason not in (None, "noise", "motion"):
        return f"Its verdict is {scan.verdict}, for this reason: {scan.reason}."

    noise, motion = _compare_noise(scan), _compare_motion(scan)
    failures = Counter(quality.reason for quality in scan.slices if quality.verdict == "fail")
    failing = f"{failures.total()} of its {len(scan.slices)} slices"
    medians_pass = scan.score >= scan.passes_from and scan.motion < scan.motion_passes_below
    if scan.verdict == "moderate" and medians_pass:
        return (
            f"The median slice passes, but {failing} {'fails' if failures.total() == 1 else 'fail'}"
            f", mostly for {scan.reason}. A scan is at best moderate if over a fifth fail."
        )
    if scan.reason:
        return f"The median slice's {noise if scan.reason == 'noise' else motion}."
    explanation = f"The median slice's {noise}. Its {motion}."
    if failures:
        explanation += f" A fifth of the slices may fail, and {failing} did."
    return explanation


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


def _compare_noise(scan: Assessment) -> str:
    score, low, high = format_apart(1, scan.score, scan.fails_below, scan.passes_from)
    if scan.score < scan.fails_below:
        return f"noise score is {score}, and below {low} fails"
    if scan.score < scan.passes_from:
        return f"noise score is {score}, and from {low} to {high} is moderate"
    return f"noise score is {score}, and {high} or more passes"


def _compare_motion(scan: Assessment) -> str:
    motion, low, high = format_apart(
        2, scan.motion, scan.motion_passes_below, scan.motion_fails_from
    )
    if scan.motion >= scan.motion_fails_from:
        return f"motion is {motion}, and {high} or more fails"
    if scan.motion >= scan.motion_passes_below:
        return f"motion is {motion}, and from {low} to {high} is moderate"
    return f"motion is {motion}, and below {low} passes"


def format_apart(min_decimals: int, *values: float) -> list[str]:
    """Format numbers with enough decimals that a score does not look equal to its limit."""
    for decimals in range(min_decimals, min_decimals + 4):
        texts = [f"{value:.{decimals}f}" for value in values]
        if len(set(texts)) == len(set(values)):
            break
    return texts
