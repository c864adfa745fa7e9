"""`python -m benchmarks [--json] [CASE...]` runs the named cases, or all of them."""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks import (
    cardiac,
    features,
    files,
    reconstruction,
    scanners,
    serving,
    tenfold,
    triage,
    varnet,
)
from benchmarks.timing import Result

CASES = {
    case.__name__: case
    for case in (
        triage.training_step,
        triage.mask_search,
        triage.bootstrap,
        files.training_batches,
        files.ismrmrd_loading,
        files.espirit_maps,
        serving.server_throughput,
        serving.server_answer,
        serving.server_memory,
        reconstruction.cg_sense,
        reconstruction.l1_wavelet,
        reconstruction.trajectory_step,
        reconstruction.other_workloads,
        varnet.varnet_step,
        cardiac.pretraining_step,
        scanners.simulation,
        features.commands,
        features.two_jobs,
        tenfold.tenfold_inputs,
    )
}

parser = argparse.ArgumentParser(description="Time scantrial beside its peers, on an idle machine.")
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
parser.add_argument("--json", action="store_true", help="print only JSON")
arguments = parser.parse_args()
if unknown := set(arguments.cases) - set(CASES):
    parser.error(f"unknown case: {', '.join(unknown)}")

results = []
with tempfile.TemporaryDirectory() as folder:
    for name in arguments.cases or CASES:
        outcome = CASES[name](Path(folder))
        for result in [outcome] if isinstance(outcome, Result) else outcome:
            results.append(asdict(result) | {"ratio": result.ratio})
            if not arguments.json:
                print(result, flush=True)
if arguments.json:
    print(json.dumps(results, indent=1))
