"""From a model to its Pulseq file, through a Bloch simulation to raw data, and back to `predict`.

`python -m tests.protocol.closed_loop FOLDER` does that for a turbo spin echo, EPI and a spiral.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import scantrial
from scantrial.physics.simulation import smooth_phase
from scantrial.simulation.coils import coil_sensitivities
from scantrial.simulation.preparation import prepare
from tests.protocol.agreement import EXAMPLES, air_field_hz, harmonic_hz, played, tissue_maps
from tests.protocol.bloch import receive, write_mrd

# The readout runs to the back, the phase encoding to the left, and the slices up.
DIRECTIONS = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 1]])


def scan_on_bloch_scanner(protocol, scans, folder, air_cavities, seed=0):
    """Write each virtual patient's raw data, which have no counters and no trajectory."""
    _, playback = played(protocol, folder)
    rng, samples = np.random.default_rng(seed), len(playback.readouts[-1].trajectory.k)
    # The trial's SNR is that of the tissue level, between white and grey matter, in each part.
    level = protocol.signal_model.white_signal * 1.14
    noise_sd = level / protocol.snr * np.sqrt(2 * samples / protocol.matrix[0])
    coil_maps = (
        coil_sensitivities(protocol.coils, protocol.matrix).numpy() if protocol.coils else None
    )
    for name, scan in scans.items():
        phase = np.exp(1j * smooth_phase(*protocol.matrix, rng).numpy())
        maps = tissue_maps(scan, protocol.matrix) * phase
        b0_hz = harmonic_hz(protocol)
        if air_cavities:
            b0_hz = b0_hz + air_field_hz(protocol, prepare(scan, protocol).air_field_ppm)
        raw = receive(
            playback,
            maps,
            coil_maps=coil_maps,
            b0_hz=b0_hz,
            noise_sd=noise_sd,
            rng=rng,
        )
        write_mrd(folder / f"{name}.mrd", playback, raw, protocol.matrix, DIRECTIONS)
        yield folder / f"{name}.mrd"


def close_the_loop(run, cohort, arm, folder, air_cavities=False):
    """Return the trial's test rows, with the `bloch` score and call of each beside them."""
    trial = pd.read_csv(run.predictions).query("arm == @arm")
    members = enumerate(cohort.members)
    scans = {m.patient: cohort.scan(i) for i, m in members if m.patient in set(trial["patient"])}
    model = scantrial.Model.load(run.folder / "models" / arm)
    files = list(scan_on_bloch_scanner(model.card.protocol, scans, folder, air_cavities))
    rows = scantrial.predict(model, *files, out=folder / f"{arm}.csv", force=True)
    rows = rows.rename(columns={"score": "bloch", "call": "bloch_call"})
    return trial.merge(rows[["patient", "slice", "bloch", "bloch_call"]])


def main(folder):
    # The Bloch simulation has one kind of lesion, so the virtual ones all get its contrast.
    cohort = scantrial.virtual_cohort(folder / "cohort", patients=120, contrast=(0.88, 0.88))
    names = ["flair-tse", "flair-epi", "flair-spiral"]
    study = scantrial.Study(
        targets=["lesion"],
        reference=names[0],
        test_share=0.4,
        scanner={"snr": 30},
        arms={name: {"protocol": str(EXAMPLES / f"{name}.toml")} for name in names},
    )
    run = scantrial.run(study, cohort, folder / "run", progress=True)
    print("arm, air cavities, slices, AUROC in the trial, AUROC through Bloch, slices not assessed")
    for name, air_cavities in product(names, (True, False)):
        rows = close_the_loop(run, cohort, name, folder, air_cavities)
        scores = (rows[column].fillna(0.5) for column in ("score", "bloch"))
        aurocs = [f"{roc_auc_score(rows['truth'], score):.4f}" for score in scores]
        declined = (rows["bloch_call"] == "cannot assess").sum()
        print(name, air_cavities, len(rows), *aurocs, declined, sep=", ")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
