"""The search by successive halving, beside scoring every candidate on every validation slice.

    python -m benchmarks.protocol_search STUDY COHORT RUN ARM

It takes the shared reader of a finished run's first fit, and that arm's first list of candidates.
Both sides get scans that are prepared already. Times are CPU seconds.
"""

import argparse
import tempfile
import time
from pathlib import Path

import scantrial
from scantrial.device import thread_limit
from scantrial.trial.plan import make_plan
from scantrial.trial.search.ranking import order_slices
from scantrial.trial.step import StepContext
from scantrial.trial.steps.search import list_candidates, rank_candidates, score_candidate


def compare(study, cohort, run, arm, context):
    plan = make_plan(study, cohort)
    validation, folder = plan.subset(plan.splits[0].validation, arm), run / "models" / arm
    shared = scantrial.Model.load(folder / "folds/0" if (folder / "folds").exists() else folder)
    baseline = plan.arms[arm].cards[0].protocol
    listed = list_candidates(context, baseline, plan.finalists[arm].spaces[0])
    for candidate in listed.candidates:
        scans = context.scans(validation, candidate.protocol(baseline))
        for member in validation.members:
            scans[member]

    start = time.process_time()
    winner = rank_candidates(context, shared, listed, validation).best[0]
    search_s, places = time.process_time() - start, order_slices(validation, shared)
    print(
        f"{len(listed.candidates)} candidates, {len(places)} slices: {search_s:.0f} s", flush=True
    )
    start = time.process_time()
    scores = [
        score_candidate(context, shared, listed, index, validation, places)
        for index in range(len(listed.candidates))
    ]
    full_s, best = time.process_time() - start, min(scores, key=lambda score: score.loss)
    rank = 1 + sum(score.loss < winner.loss for score in scores)
    print(f"In full: {full_s:.0f} s, which is {full_s / search_s:.1f} times as long")
    print(f"The search's winner: rank {rank}, loss {winner.loss:.4f}, AUROC {winner.auc:.4f}")
    print(f"The least loss: {best.loss:.4f}, AUROC {best.auc:.4f}")
    print(f"The highest AUROC of any: {max(score.auc for score in scores):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("study", "cohort", "run"):
        parser.add_argument(name, type=Path)
    parser.add_argument("arm")
    with tempfile.TemporaryDirectory() as cache, thread_limit(1):
        compare(**vars(parser.parse_args()), context=StepContext(Path(cache)))
