"""The closed loop on a real cohort: python -m tests.protocol.real_patients RUN COHORT ARM

Each fold's exported file is played by the Bloch simulation to that fold's test patients, and its
model reads the raw data. Real scans have no tissue maps, so both sides share the trial's split into
tissues, and its fields. The pulses, the signals, the encoding and the noise are independent.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import scantrial
from scantrial.physics.simulation import smooth_phase
from scantrial.simulation.coils import coil_sensitivities
from scantrial.simulation.noise import noise_sds
from scantrial.simulation.preparation import prepare
from tests.protocol.agreement import air_field_hz, harmonic_hz, played
from tests.protocol.bloch import receive, write_mrd
from tests.protocol.closed_loop import DIRECTIONS


def read_through_bloch(model, playback, scan, folder, rng):
    """Return rows of `slice` and `bloch` score. A stack is cut or padded to the protocol's."""
    protocol = model.card.protocol
    prepared, count = prepare(scan, protocol), protocol.sequence.slices
    firsts = np.unique(prepared.scanner_slices, return_index=True)[1][:count]

    def as_stack(images):
        return np.pad(images[firsts], [(0, count - len(firsts))] + [(0, 0)] * (images.ndim - 1))

    maps = as_stack(prepared.tissues).swapaxes(0, 1).astype(np.float32)
    maps = maps * np.exp(1j * smooth_phase(*protocol.matrix, rng).numpy())
    samples = len(playback.readouts[-1].trajectory.k)
    total_sd = noise_sds(prepared.noise, protocol)[0][0, 0] * protocol.signal_model.white_signal
    raw = receive(
        playback,
        maps,
        coil_maps=coil_sensitivities(protocol.coils, protocol.matrix).numpy()
        if protocol.coils
        else None,
        b0_hz=harmonic_hz(protocol) + air_field_hz(protocol, as_stack(prepared.air_field_ppm)),
        noise_sd=total_sd * np.sqrt(2 * samples / protocol.matrix[0]),
        rng=rng,
    )
    write_mrd(folder / "scan.mrd", playback, raw, protocol.matrix, DIRECTIONS)
    rows = scantrial.predict(model, folder / "scan.mrd", out=folder / "calls.csv", force=True)
    covered = np.flatnonzero(prepared.scanner_slices < count)
    rows = rows.set_index("slice").loc[prepared.scanner_slices[covered]]
    declined = (rows["call"] == "cannot assess").to_numpy()
    return pd.DataFrame({"slice": covered, "bloch": rows["score"].to_numpy(), "declined": declined})


def main(run, cohort, arm, folder):
    trial = pd.read_csv(run / "predictions.csv", dtype={"patient": str}).query("arm == @arm")
    index_of = {member.patient: index for index, member in enumerate(cohort.members)}
    tables, rng = [], np.random.default_rng(0)
    print("folds, slices, not assessed, AUROC in the trial, AUROC through Bloch")
    for fold, rows in trial.groupby("fold"):
        model = scantrial.Model.load(run / "models" / arm / "folds" / str(fold))
        _, playback = played(model.card.protocol, folder)
        for patient, of_patient in rows.groupby("patient"):
            scan = cohort.scan(index_of[patient])
            tables.append(of_patient.merge(read_through_bloch(model, playback, scan, folder, rng)))
        both = pd.concat(tables)
        assessed = both.dropna(subset="bloch")
        aurocs = (roc_auc_score(assessed["truth"], assessed[key]) for key in ("score", "bloch"))
        counts = fold + 1, len(both), both["declined"].sum()
        print(*counts, *(f"{auroc:.4f}" for auroc in aurocs), sep=", ", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), scantrial.Cohort(sys.argv[2]), sys.argv[3], Path(scratch))
