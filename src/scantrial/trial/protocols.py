"""How each arm scans, as a run records it."""

from scantrial.acquisition.conversion import uses_tissues
from scantrial.acquisition.gradients import gradient_and_slew
from scantrial.base.files import digest
from scantrial.recon.regularised import SolverSettings
from scantrial.report.results import (
    ContrastSource,
    Protocol,
)
from scantrial.trial.fit import Fit
from scantrial.trial.pretraining import PSNR


def fit_fingerprint(fit: Fit) -> str:
    """Changes with the code, a custom network, or a file of weights, coordinates or a scanner."""
    stages = [stage.name for stage in fit.stages.values()]
    return digest(stages, fit.start.scanner.limits, fit.start.sequence.model_dump())


def protocol_of(fit: Fit) -> Protocol:
    acquisition, settings = fit.acquisition, fit.imaging.settings
    taught = fit.stages.get("pretrain")
    expected = fit.grading.expected if fit.grading else None
    schedule = acquisition.schedule()
    noises = [fit.scans.scan(index).added_noise for index in fit.validation]
    gradient, slew = gradient_and_slew(schedule.waveforms.hz_m)
    return Protocol(
        sequence=acquisition.sequence.model_copy(
            update={"kind": acquisition.sequence.family, "echo_train": schedule.echoes}
        ),
        scanner=acquisition.scanner,
        fingerprint=fit_fingerprint(fit),
        matrix=acquisition.matrix,
        already_noisier=sum(bool(own and any(own.whole) and not any(own.sd)) for own in noises)
        / len(noises),
        snr=acquisition.snr,
        contrast=_contrast_source(fit),
        imperfections=acquisition.imperfections,
        samples=len(schedule.shots),
        gradient_mt_m=gradient.max(),
        slew_t_m_s=slew.max(),
        quality=expected.score if expected else None,
        frames=acquisition.phases,
        pretraining_psnr=float(taught.result()[PSNR]) if taught else None,
        regularisation=settings.regularisation if isinstance(settings, SolverSettings) else None,
    )


def _contrast_source(fit: Fit) -> ContrastSource:
    scans = [fit.plan.cohort.scan(index) for index in fit.train]
    if all(uses_tissues(fit.grid, scan) for scan in scans):
        return "relaxation"
    return "curve" if fit.grid.scanner.contrast else "source"
