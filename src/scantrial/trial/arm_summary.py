"""How each arm scans, as `results.json` records it."""

import numpy as np

from scantrial.base.files import digest
from scantrial.models.readers.dense import DenseSettings
from scantrial.protocol.gradients import gradient_and_slew
from scantrial.recon.regularised import SolverSettings
from scantrial.report.results import ContrastSource, Masks, ProtocolSummary
from scantrial.simulation.low_field import uses_tissues
from scantrial.trial.finished_fit import FinishedFit
from scantrial.trial.fit import Fit
from scantrial.trial.plan import Plan
from scantrial.trial.reader_sharing import find_family


def fit_fingerprint(fit: Fit) -> str:
    """Return a name that changes with the code, a custom network, or any file that an arm names."""
    return digest([step.key for step in fit.steps])


def summarise_protocol(plan: Plan, deployed: FinishedFit) -> ProtocolSummary:
    card, protocol = deployed.card, deployed.card.protocol
    schedule = protocol.schedule()
    gradient_mt_m, slew_t_m_s = gradient_and_slew(schedule.waveforms.hz_m)
    patients = deployed.split.validation or deployed.split.test
    noises = [deployed.scans[index].noise for index in plan.members(patients)]
    is_noisier = [bool(n and n.total_sd.any() and not n.added_sd.any()) for n in noises]
    played = {"kind": protocol.sequence.family, "echo_train": schedule.echoes}
    solver = card.reconstruction if isinstance(card.reconstruction, SolverSettings) else None
    return ProtocolSummary(
        sequence=protocol.sequence.model_copy(update=played),
        scanner=protocol.scanner,
        fingerprint=fit_fingerprint(deployed.fit),
        matrix=protocol.matrix,
        already_noisier=np.mean(is_noisier),
        snr=protocol.snr,
        contrast=_contrast_source(plan, deployed),
        imperfections=protocol.imperfections,
        samples=len(schedule.shots),
        gradient_mt_m=gradient_mt_m.max(),
        slew_t_m_s=slew_t_m_s.max(),
        quality=card.quality.score if card.quality else None,
        frames=protocol.frames if protocol.is_cine else None,
        pretraining_psnr=card.pretraining_psnr,
        reader_pixel_mm=card.reader.pixel_mm if isinstance(card.reader, DenseSettings) else None,
        reader_family=find_family(deployed.name, plan.study),
        regularisation=solver.regularisation if solver else None,
    )


def summarise_masks(deployed: FinishedFit, folds: list[FinishedFit]) -> Masks:
    protocol = deployed.card.protocol
    has_several_contrasts = len(protocol.contrasts) > 1
    first, *others = (
        Masks(
            available=protocol.available,
            deployed=protocol.lines[contrast][frame],
            folds=[fit.card.protocol.lines[contrast][frame] for fit in folds],
            contrast=str(protocol.contrasts[contrast]) if has_several_contrasts else None,
            frame=frame if protocol.is_cine else None,
        )
        for contrast, frame in np.ndindex(len(protocol.contrasts), protocol.frames)
    )
    return first.model_copy(update={"others": others})


def _contrast_source(plan: Plan, fit: FinishedFit) -> ContrastSource:
    protocol, members = fit.card.protocol, plan.members(fit.split.train or fit.split.test)
    if all(uses_tissues(protocol, plan.cohort.scan(index)) for index in members):
        return "relaxation"
    return "curve" if protocol.scanner.contrast else "source"
