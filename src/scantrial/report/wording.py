"""A run's answer in words, worked out from its results."""

from scantrial.report.results import Results
from scantrial.stats.comparison import Outcome
from scantrial.stats.measures import MeasureOutcome


def percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def seconds(time_s: float | None) -> str:
    return f"{time_s or 0:,.0f} s" if (time_s or 0) >= 100 else f"{time_s or 0:.3g} s"


def conditions(results: Results, arm: str) -> str:
    cost, scanner = results.cost[arm], results.protocols[arm].scanner
    where = "on its simulated scanner" if scanner.name == arm else f"on the scanner {scanner.name}"
    parts = [where] if scanner.name else []
    if arm not in results.masks:
        parts.append(f"with {cost.lines} readouts in place of {cost.of_lines}")
    elif cost.fraction < 1 or not parts:
        parts.append(f"with {percent(cost.fraction)} of the lines")
    if (contrast := results.study["arms"][arm]["lesion_contrast"]) < 1:
        parts.append(f"at {percent(contrast)} lesion contrast")
    return " ".join(parts)


def answer(results: Results) -> str:
    """The trial's answer in one sentence. Findings come before the look of the images."""
    if results.measures:
        return _about_measures(results)
    return _about_findings(results) if results.cohort.targets else _about_images(results)


def _about_measures(results: Results) -> str:
    """Targets differ in kind and in margin, so an arm is described by its least certain one."""
    arms = {
        arm: {t: o for t, o in outcomes.items() if isinstance(o, Outcome | MeasureOutcome)}
        for arm, outcomes in results.arms.items()
    }
    name, reference = results.reference, arms.pop(results.reference)

    def figure(outcome: Outcome | MeasureOutcome, named: bool = True) -> str:
        if isinstance(outcome, Outcome):
            return f"{'AUROC ' * named}{outcome.auc:.3f}"
        return f"{(outcome.figure[0] + ' ') * named}{outcome.figure[1]:{outcome.form}}"

    for target, own in reference.items():
        floor = results.floor[target].auc if target in results.floor else 0.5
        if own.auc_ci[0] <= max(floor, 0.5) if isinstance(own, Outcome) else not own.beats_floor:
            return (
                f"No answer: on {target} the reference, {name} ({figure(own)}), was not shown to "
                "beat guessing, so matching it proves nothing."
            )
    arms = {arm: own for arm, own in arms.items() if len(own) == len(reference)}
    if not arms:
        return f"{name} reached {'; '.join(f'{figure(o)} on {t}' for t, o in reference.items())}."

    def doubt(arm: str) -> tuple[float, str]:
        return max((o.non_inferiority_p or 0, target) for target, o in arms[arm].items())

    def described(arm: str) -> str:
        target = doubt(arm)[1]
        shown = sum(bool(own.non_inferior) for own in arms[arm].values())
        some = f"it was on {shown} of the {len(reference)}; " * (0 < shown < len(reference))
        return (
            f"({some}{'least surely ' * (len(reference) > 1)}on {target}, "
            f"{figure(arms[arm][target])} "
            f"against {figure(reference[target], False)})."
        )

    standard = f"as good as {name}" + (" on every target" if len(reference) > 1 else "")
    if passed := [arm for arm in arms if all(own.non_inferior for own in arms[arm].values())]:
        arm = min(passed, key=lambda arm: (results.cost[arm].fraction, doubt(arm)))
        return f"Yes: {arm}, {conditions(results, arm)}, was {standard} {described(arm)}"
    undecided = [arm for arm in arms if all(o.verdict != "inferior" for o in arms[arm].values())]
    arm = min(undecided or arms, key=doubt)
    claim = "Inconclusive: no arm was shown to be" if undecided else "No: no arm was"
    return f"{claim} {standard}. The closest was {arm}, {conditions(results, arm)} {described(arm)}"


def _about_images(results: Results) -> str:
    others = dict(results.images)
    reference = others.pop(results.reference)
    if not others:
        return f"The only arm, {results.reference}, reached a PSNR of {reference.psnr:.1f} dB."
    best = max(others, key=lambda arm: others[arm].psnr)
    standard = f"as good as {results.reference} to within {results.margin_db:g} dB"
    if better := [arm for arm in others if others[arm].superior]:
        arm = max(better, key=lambda arm: others[arm].psnr)
        claim = f"Better: {{}} gave better images than {results.reference}"
    elif passed := [arm for arm in others if others[arm].non_inferior]:
        arm = min(passed, key=lambda arm: (results.cost[arm].fraction, -others[arm].psnr))
        claim = f"Yes: {{}} was {standard}"
    elif any(outcome.verdict == "inconclusive" for outcome in others.values()):
        arm, claim = best, f"Inconclusive: no arm was shown to be {standard}; {{}} came closest"
    else:
        arm, claim = best, f"No: no arm was {standard}; {{}} came closest"
    low, high = others[arm].difference_ci or (0, 0)
    return (
        claim.format(f"{arm}, {conditions(results, arm)},")
        + f" (PSNR {others[arm].psnr:.1f} against {reference.psnr:.1f} dB; difference "
        f"{others[arm].difference:+.1f}, 95% interval {low:+.1f} to {high:+.1f})."
    )


def _about_findings(results: Results) -> str:
    reference = results.findings[results.reference]
    for target, outcome in reference.items():
        floor = results.floor[target].auc if target in results.floor else 0.5
        if outcome.auc_ci[0] <= max(floor, 0.5):  # anything is as good as a reader that fails
            rival = f"slice position alone ({floor:.3f})" if floor > 0.55 else "chance"
            return (
                f"No answer: on {target} the reference, {results.reference} (AUROC "
                f"{outcome.auc:.3f}), was not shown to beat {rival}, so matching it proves nothing."
            )
    others = [arm for arm in results.findings if arm != results.reference]
    if not others:
        areas = " and ".join(f"{o.auc:.3f} for {target}" for target, o in reference.items())
        return f"The only arm, {results.reference}, reached an AUROC of {areas}."

    def worst(arm: str) -> str:
        return min(reference, key=lambda target: results.findings[arm][target].difference or 0)

    def described(arm: str) -> tuple[str, str]:
        target, outcome = worst(arm), results.findings[arm][worst(arm)]
        low, high = outcome.difference_ci or (0, 0)
        figures = (
            f"AUROC {outcome.auc:.3f} against {reference[target].auc:.3f}"
            + (f" on {target}, its weakest target" if len(reference) > 1 else "")
            + f"; difference {outcome.difference:+.3f}, 95% interval {low:+.3f} to {high:+.3f}"
        )
        return f"{arm}, {conditions(results, arm)},", figures

    def gap(arm: str) -> float:
        return -(results.findings[arm][worst(arm)].difference or 0)

    verdicts = {arm: {o.verdict for o in results.findings[arm].values()} for arm in others}
    standard = f"as good as {results.reference} to within {results.margin:g} AUROC"

    def caveat(arm: str) -> str:
        small = [o.small_lesions for o in results.findings[arm].values() if o.small_lesions]
        lost = max((-(o.difference or 0) for o in small), default=0)
        return f", though on small lesions it lost {lost:.3f}" if lost > results.margin else ""

    def on_scanner(scanner: str) -> str:
        frontier, whole = results.frontiers[scanner], results.cost[results.reference]
        arm = frontier.shortest or frontier.order[0]
        cost, figures = results.cost[arm], described(arm)[1]
        size = f"{cost.lines} readouts a slice in {seconds(cost.scan_time_s)}"
        opening = f"On {scanner}, " if results.protocols[arm].scanner.name else ""
        if not frontier.shortest:
            return (
                f"{opening}no scan was shown to be {standard}. Testing stopped at the "
                f"longest, {arm}: {size} ({figures})."
            )
        return (
            f"{opening}the shortest scan shown to be {standard} is {arm}: {size}, against "
            f"{whole.lines} in {seconds(whole.scan_time_s)} ({figures}){caveat(arm)}."
        )

    if results.frontiers:
        return " ".join(own[0].upper() + own[1:] for own in map(on_scanner, results.frontiers))
    if passed := [arm for arm in others if verdicts[arm] == {"non-inferior"}]:
        cheapest = min(passed, key=lambda arm: (results.cost[arm].fraction, gap(arm)))
        arm, figures = described(cheapest)
        return f"Yes: {arm} was {standard} ({figures}){caveat(cheapest)}."
    if undecided := [arm for arm in others if "inferior" not in verdicts[arm]]:
        arm, figures = described(min(undecided, key=gap))
        return (
            f"Inconclusive: no arm was shown to be {standard}, but {arm} came closest and is not "
            f"ruled out ({figures})."
        )
    arm, figures = described(min(others, key=gap))
    return f"No: no arm was {standard}, and the closest, {arm} was clearly worse ({figures})."
