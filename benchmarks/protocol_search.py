"""The search by successive halving, beside scoring every candidate on every validation slice.

    python -m benchmarks.protocol_search STUDY COHORT RUN ARM

It takes the shared reader of a finished run's first fit, and that arm's first list of candidates.
Both sides get scans that are prepared already. Times are CPU seconds. Candidates are scored
in a random order, so the lines printed on the way estimate the last.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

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
    start, scores = time.process_time(), []
    for index in np.random.default_rng(0).permutation(len(listed.candidates)).tolist():
        scores.append(score_candidate(context, shared, listed, index, validation, places))
        if len(scores) % 20 == 0 or len(scores) == len(listed.candidates):
            full_s = (time.process_time() - start) * len(listed.candidates) / len(scores)
            best = min(scores, key=lambda score: score.loss)
            print(
                f"{len(scores)} scored in full: all take {full_s / search_s:.1f} times as long as "
                f"the search. {sum(score.loss < winner.loss for score in scores)} have less loss "
                f"than its winner. The best has an AUROC of {best.auc:.4f} against "
                f"{winner.auc:.4f}, and the highest is {max(score.auc for score in scores):.4f}.",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("study", "cohort", "run"):
        parser.add_argument(name, type=Path)
    parser.add_argument("arm")
    with tempfile.TemporaryDirectory() as cache, thread_limit(1):
        compare(**vars(parser.parse_args()), context=StepContext(Path(cache)))
