"""How each arm scans, as `results.json` records it."""

import numpy as np

from scantrial.base.files import digest
from scantrial.data.source import ScanNoise
from scantrial.models.readers.dense import DenseSettings
from scantrial.protocol.card import make_card
from scantrial.protocol.gradients import gradient_and_slew
from scantrial.protocol.protocol import Protocol
from scantrial.recon.regularised import SolverSettings
from scantrial.report.results import (
    ContrastSource,
    FamilyLeader,
    FinalistSummary,
    Masks,
    ProtocolSummary,
)
from scantrial.simulation.low_field import uses_tissues
from scantrial.simulation.noise import noise_sds
from scantrial.simulation.tissue_maps import has_tissue_maps
from scantrial.trial.arm import Arm
from scantrial.trial.finished_fit import FinishedFit
from scantrial.trial.fit import Fit
from scantrial.trial.plan import Plan
from scantrial.trial.reader_sharing import find_family
from scantrial.trial.search.finalists import Finalist
from scantrial.trial.steps.search import find_winner


def fit_fingerprint(fit: Fit) -> str:
    """Return a name that changes with the code, a custom network, or any file that an arm names."""
    return digest([step.key for step in fit.steps])


def summarise_protocol(plan: Plan, deployed: FinishedFit) -> ProtocolSummary:
    card, protocol = deployed.card, deployed.card.protocol
    schedule = protocol.schedule()
    gradient_mt_m, slew_t_m_s = gradient_and_slew(schedule.trains.readout_gradients())
    patients = deployed.split.validation or deployed.split.test
    noises = [deployed.scans[index].noise for index in plan.members(patients)]
    is_noisier = [bool(noise and protocol.snr and _is_noisier(noise, protocol)) for noise in noises]
    played = {"kind": protocol.sequence.family, "echo_train": schedule.trains.echoes}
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
        signal_model=protocol.signal_model,
        card=make_card(protocol, deployed.name, protocol.signal_model is not None),
        samples=len(schedule.trains.encodings.shots),
        gradient_mt_m=gradient_mt_m.max(),
        slew_t_m_s=slew_t_m_s.max(),
        quality=card.quality.score if card.quality else None,
        frames=protocol.frames if protocol.is_cine else None,
        pretraining_psnr=card.pretraining_psnr,
        reader_pixel_mm=card.reader.pixel_mm if isinstance(card.reader, DenseSettings) else None,
        reader_family=find_family(deployed.name, plan.study),
        regularisation=solver.regularisation if solver else None,
    )


def summarise_finalist(
    finalist: Finalist, deployed: FinishedFit, folds: list[FinishedFit]
) -> FinalistSummary:
    rankings = deployed.rankings
    counts = ("ranked", "dominated", "illegal", "slices_read")
    return FinalistSummary(
        order=finalist.order,
        value=finalist.value,
        seconds=finalist.spaces[0].seconds,
        is_stock=finalist.is_stock,
        **{key: sum(getattr(ranking, key) for ranking in rankings) for key in counts},
        slices_in_full=sum(ranking.ranked * ranking.slices for ranking in rankings),
        leaders=[
            FamilyLeader(
                card=make_card(best.candidate.protocol(ranking.baseline), best.candidate.family),
                loss=best.loss,
                auc=best.auc,
            )
            for ranking in rankings
            for best in ranking.best[:1]
        ],
        folds=[make_card(fit.card.protocol, finalist.name) for fit in folds],
    )


def as_it_turned_out(deployed: FinishedFit) -> Arm:
    """Return a finalist's arm with the settings of its winner, in place of its baseline's."""
    protocol, winner = deployed.card.protocol, find_winner(deployed.rankings).candidate
    keys = {key: getattr(protocol, key) for key in ("scanner", "sequence", "coils")}
    keys |= {"sampling": winner.sampling, "reconstruction": deployed.card.reconstruction}
    return deployed.arm.model_copy(update=keys | {"protocol": None})


def _is_noisier(noise: ScanNoise, protocol: Protocol) -> bool:
    total_sd, present_sd = noise_sds(noise, protocol)
    return bool(total_sd.any() and (present_sd >= total_sd).all())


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
    if protocol.signal_model:
        if all(has_tissue_maps(plan.cohort.members[i].scan.tissues, protocol) for i in members):
            return "relaxation"
        return "curve" if protocol.scanner.contrast else "scaled"
    if all(uses_tissues(protocol, plan.cohort.scan(index)) for index in members):
        return "relaxation"
    return "curve" if protocol.scanner.contrast else "source"
