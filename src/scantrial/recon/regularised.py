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
    """An iterative solver's table.

    Attributes:
        kind: an iterative solver, with a penalty on the image, on its differences or on its
            wavelets.
        regularisation: the penalty's weight. By default each fit tunes it on 12 validation slices,
            to a factor of 2.
        iterations: the solver's steps. By default they are 20, or 50 for `l1-wavelet` on the grid.
    """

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
