"""CG-SENSE, QPLS and L1-wavelet, as reconstructions that a study can name."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field
from torch import Tensor

from scantrial.physics.encoding import Encoding
from scantrial.recon import solvers
from scantrial.recon.base import MethodSettings, Reconstruction

SOLVERS: dict[str, Callable[..., Tensor]] = {
    "cg-sense": solvers.cg_sense,
    "qpls": solvers.qpls,
    "l1-wavelet": solvers.l1_wavelet,
}


class SolverSettings(MethodSettings):
    """Where `regularisation` is None, a study tunes it, and `recon` takes the solver's default."""

    kind: Literal["cg-sense", "qpls", "l1-wavelet"]
    regularisation: float | None = Field(None, ge=0, le=1e6)
    iterations: int | None = Field(None, ge=1, le=500)

    def build(self) -> Reconstruction:
        return _Solver(self)


class _Solver(Reconstruction):
    def __init__(self, settings: SolverSettings) -> None:
        super().__init__()
        self.settings = settings

    def solve(self, encoding: Encoding, samples: Tensor) -> Tensor:
        options = self.settings.model_dump(exclude={"kind"}, exclude_none=True)
        return SOLVERS[self.settings.kind](encoding, samples, **options)
