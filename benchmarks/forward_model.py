"""What the sequence-true forward model adds to a training step: python -m benchmarks.forward_model

Each example protocol is trained on with its signal model and without, on 256 x 256 virtual patients
with the default reader. Times are CPU seconds.
"""

import tempfile
import time
from pathlib import Path

import scantrial
from scantrial.device import thread_limit
from scantrial.trial.fit import plan_fit
from scantrial.trial.plan import make_plan
from scantrial.trial.step import StepContext

PROTOCOLS = Path(__file__).parents[1] / "examples" / "protocols"


def time_training(cohort, protocol_file, cache):
    """Return the least seconds of a training with the signal model, and of one without."""
    arms = {"arm": {"protocol": str(protocol_file)}}
    study = scantrial.Study(
        targets=["lesion"], reference="arm", test_share=0.25, training={"epochs": 2}, arms=arms
    )
    fit = plan_fit(make_plan(study, cohort), "arm")
    step = next(step for step in fit.steps if step.activity == "training")
    plain = fit.card.protocol.model_copy(update={"signal_model": None})
    seconds = {}
    for protocol in (fit.card.protocol, plain) * 3:  # The first of each also prepares the scans.
        imaging = fit.card.model_copy(update={"protocol": protocol, "reader": None})
        start = time.process_time()
        step.function(StepContext(cache), **dict(step.arguments) | {"family": [imaging]})
        seconds.setdefault(protocol, []).append(time.process_time() - start)
    return [min(times) for times in seconds.values()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, thread_limit(1):
        size = {"patients": 8, "matrix": 256, "slices": 12, "healthy_share": 0}
        virtual = scantrial.virtual_cohort(Path(folder) / "cohort", **size)
        for path in sorted(PROTOCOLS.glob("*.toml")):
            with_model, without = time_training(virtual, path, Path(folder) / "cache")
            print(f"{path.stem}: {with_model / without:.2f} times as slow", flush=True)
