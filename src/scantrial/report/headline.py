"""A run's finding in plain words: what kind of scan, how much faster, and read by what."""

from scantrial.protocol.card_wording import name_sequence
from scantrial.report.results import Results
from scantrial.report.scanners import describe_scanner
from scantrial.report.search import list_other_choices
from scantrial.report.wording import describe_misses, find_weakest, format_percent, format_seconds
from scantrial.stats.image_quality import IMAGE

_SHAPES = {
    "spiral": "spiral",
    "dense-spiral": "spiral",
    "radial": "radial",
    "golden-angle": "radial",
}
_READERS = {
    "external": "the program {name}, as it is",
    "hotelling": "a model observer (a linear filter)",
}


def compose_headline(results: Results) -> str:
    """Return a few sentences on the leading arm, or "" if no arm could be compared."""
    targets = results.deciding_targets
    arms = [arm for arm in results.leading_arms if results.arms[arm].keys() >= set(targets)]
    if not arms:
        return ""
    if any(results.arms[results.reference][target].reason for target in targets):
        return "This trial cannot tell whether any scan is as good as the reference scan."
    arm = results.best_images or next((arm for arm in arms if arm in results.passed), arms[0])
    task = "in how closely its images match the full scan"
    if targets != [IMAGE]:
        finds = "finding" if targets == list(results.cohort.targets) else "measuring"
        names = ", ".join("lesions" if name == "lesion" else name for name in targets)
        task = f"at {finds} {names}, when both were read by {_name_reader(results, arm)}"
    subject = f"{_describe_scan(results, arm)}, {_compare_times(results, arm)},"
    if arm in results.passed:
        verdict = "better than" if results.best_images else "as good as"
        claim = f"{subject} was {verdict} the reference {task}."
    else:
        is_worse = find_weakest(results, arm)[1].verdict == "inferior"
        verdict = "worse than it" if is_worse else "neither shown to be as good nor to be worse"
        claim = (
            f"no scan was shown to be as good as the reference {task}. The closest, {subject} "
            f"was {verdict}."
        )
    if list_other_choices(results, arm):
        claim += (
            " That is the saved protocol, and some or all patients were tested with others that "
            "the same search chose."
        )
        saved_s, claimed_s = results.cost[arm].scan_time_s, results.claimed_time_s(arm)
        if saved_s and claimed_s and format_seconds(saved_s) != format_seconds(claimed_s):
            claim += f" The time is their longest. The saved one takes {format_seconds(saved_s)}."
    return f"{claim[0].upper()}{claim[1:]} {describe_misses(results, arm)}".rstrip()


def _name_reader(results: Results, arm: str) -> str:
    """Return what reads an arm and the reference, as in "a neural network"."""
    readers = (results.study["arms"][name]["reader"] for name in (arm, results.reference))
    names = [
        _READERS.get(reader["kind"], "a neural network").format(**reader) for reader in readers
    ]
    return names[0] if names[0] == names[1] else f"software ({names[0]}, against {names[1]})"


def _describe_scan(results: Results, arm: str) -> str:
    protocol, cost = results.protocols[arm], results.cost[arm]
    card, sampling = protocol.card, results.study["arms"][arm]["sampling"]["kind"]
    if arm not in results.masks:
        learned = "learned " if results.study["arms"][arm]["learn"] else ""
        kind = f"a {learned}{_SHAPES.get(sampling, 'non-Cartesian')} scan"
    elif card and protocol.signal_model and card.sampling == "regular":
        kind = f"a {name_sequence(card)}"
    elif cost.fraction < 1:
        kind = f"a scan that measures {format_percent(cost.fraction)} of the k-space lines"
    else:
        kind = "a fully sampled scan"
    scanner = describe_scanner(protocol.scanner, with_gradients=False)
    return f"{kind} on {scanner}" if scanner else kind


def _compare_times(results: Results, arm: str) -> str:
    time_s, reference_s = map(results.claimed_time_s, (arm, results.reference))
    if not (time_s and reference_s):
        return f"named {arm}"
    times = f"{format_seconds(time_s)} against {format_seconds(reference_s)}"
    if round(reference_s / time_s, 1) > 1:
        return f"{reference_s / time_s:.1f} times faster ({times})"
    return f"{'barely' if time_s < reference_s else 'no'} faster ({times})"
