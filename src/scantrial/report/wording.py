"""The phrases in which a report states its figures, its standard and its evidence."""

from scantrial.report.results import Results
from scantrial.stats.accuracy import Outcome
from scantrial.stats.comparison import AnyOutcome
from scantrial.stats.image_quality import IMAGE
from scantrial.stats.measures import MeasureOutcome


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def format_seconds(time_s: float | None) -> str:
    time_s = time_s or 0
    return f"{time_s:,.0f} s" if time_s >= 100 else f"{time_s:.3g} s"


def describe_standard(results: Results) -> str:
    """Return what it means to pass, as in "as good as full to within 0.02 AUROC"."""
    standard, targets = f"as good as {results.reference}", results.deciding_targets
    if results.measures:  # whose margins differ
        return f"{standard} on every target" if len(targets) > 1 else standard
    if targets == [IMAGE]:
        return f"{standard} to within {results.margin_db:g} dB"
    outcomes = results.findings[results.reference]
    margins = (f"{results.margin_of(name):g} {outcomes[name].endpoint.name}" for name in targets)
    return f"{standard} to within {' and '.join(dict.fromkeys(margins))}"


def rank_outcome(outcome: AnyOutcome) -> tuple[int, float, float]:
    """Rank outcomes from the surest pass to the surest failure."""
    verdicts = (None, "non-inferior", "inconclusive", "inferior")
    p_values = outcome.non_inferiority_p_adjusted or 0, outcome.non_inferiority_p or 0
    return verdicts.index(outcome.verdict), *p_values


def find_weakest(results: Results, arm: str) -> tuple[str, AnyOutcome]:
    """Return the arm's least certain target and its outcome."""
    outcomes = results.arms[arm]
    targets = [name for name in results.deciding_targets if name in outcomes]
    target = max(targets, key=lambda name: rank_outcome(outcomes[name]))
    return target, outcomes[target]


def _choose_format(outcome: AnyOutcome) -> str:
    if isinstance(outcome, MeasureOutcome):
        return outcome.form
    return ".3f" if isinstance(outcome, Outcome) else ".1f"


def format_metric(outcome: AnyOutcome) -> tuple[str, str]:
    """Return the name of what is compared, and its value as text."""
    precision = _choose_format(outcome)
    if isinstance(outcome, MeasureOutcome):
        return outcome.figure[0], f"{outcome.figure[1]:{precision}}"
    if isinstance(outcome, Outcome):
        return outcome.endpoint.name, f"{outcome.endpoint.value:{precision}}"
    return "PSNR", f"{outcome.psnr:{precision}} dB"


def cite_evidence(results: Results, arm: str) -> str:
    """Return in brackets the arm's figures on its weakest target, and any loss on small lesions."""
    target, outcome = find_weakest(results, arm)
    signed = f"+{_choose_format(outcome)}"
    compared = outcome.endpoint if isinstance(outcome, Outcome) else outcome
    low, high = compared.difference_ci or (0, 0)
    where = f" on {target}, its weakest target" if len(results.deciding_targets) > 1 else ""
    small_lesions = filter(
        None, (binary.small_lesions for binary in results.findings[arm].values())
    )
    loss = max((-(accuracy.difference or 0) for accuracy in small_lesions), default=0)
    caveat = f"; on small lesions it lost {loss:.3f}" if loss > results.margin else ""
    name, value = format_metric(outcome)
    _, reference_value = format_metric(results.arms[results.reference][target])
    return (
        f"({name} {value} against {reference_value}{where}; difference "
        f"{compared.difference:{signed}}, 95% interval {low:{signed}} to {high:{signed}}{caveat})"
    )


def describe_misses(results: Results, arm: str) -> str:
    """Return in whole sentences what an arm misses of each binary target, beside the reference."""
    sentences = []
    for target, counts in results.mistakes.get(arm, {}).items():
        reference = results.mistakes[results.reference][target]
        things = f"{counts.unit}s with {target}" if counts.unit != "lesion" else "lesions"
        things = things.replace("with lesion", "with a lesion")
        alone = f", of which the reference found {counts.missed_by_it_alone or 'none'}"
        alarms = f"{counts.false_alarms:,} false alarm{'' if counts.false_alarms == 1 else 's'}"
        sentences.append(
            f"It missed {counts.missed:,} of {counts.positives:,} {things}"
            f"{alone if counts.missed else ''}, and raised {alarms}. The reference missed "
            f"{reference.missed:,} and raised {reference.false_alarms:,}."
        )
    return " ".join(sentences)
