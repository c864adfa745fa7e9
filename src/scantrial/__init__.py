"""How short and how cheap can this MRI scan be and still find the disease?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scantrial.base.errors import InputError
from scantrial.base.version import VERSION as __version__

if TYPE_CHECKING:
    from scantrial.acquisition.scanner import Scanner
    from scantrial.data.cohort import Cohort
    from scantrial.data.formats import read_scan
    from scantrial.data.importing import import_cohort
    from scantrial.data.scan import Scan
    from scantrial.data.virtual import virtual_cohort
    from scantrial.data.virtual_hearts import virtual_hearts
    from scantrial.rating.reader_study.analysis import analyse_rating
    from scantrial.rating.reader_study.preparation import prepare_rating
    from scantrial.rating.server import serve_rating
    from scantrial.readers.custom import register_network
    from scantrial.scanning.calibration import fit_scanner
    from scantrial.scanning.simulation import simulate
    from scantrial.stats.bootstrap import bootstrap
    from scantrial.stats.comparison import compare
    from scantrial.trial.demonstration import demo
    from scantrial.trial.estimating import dry_run
    from scantrial.trial.exporting import export
    from scantrial.trial.model import Model
    from scantrial.trial.prediction import predict
    from scantrial.trial.running import ArmsFailed, Run, run
    from scantrial.trial.status import status
    from scantrial.trial.study import Study
    from scantrial.viewing.inspection import inspect
    from scantrial.viewing.reconstruction import reconstruct

# Imported on first use, so that `scantrial --help` and the statistics do not wait for torch.
_MODULES = {
    "ArmsFailed": "trial.running",
    "Cohort": "data.cohort",
    "Model": "trial.model",
    "Run": "trial.running",
    "Scan": "data.scan",
    "Scanner": "acquisition.scanner",
    "Study": "trial.study",
    "analyse_rating": "rating.reader_study.analysis",
    "bootstrap": "stats.bootstrap",
    "compare": "stats.comparison",
    "demo": "trial.demonstration",
    "dry_run": "trial.estimating",
    "export": "trial.exporting",
    "fit_scanner": "scanning.calibration",
    "import_cohort": "data.importing",
    "inspect": "viewing.inspection",
    "predict": "trial.prediction",
    "prepare_rating": "rating.reader_study.preparation",
    "read_scan": "data.formats",
    "reconstruct": "viewing.reconstruction",
    "register_network": "readers.custom",
    "run": "trial.running",
    "serve_rating": "rating.server",
    "simulate": "scanning.simulation",
    "status": "trial.status",
    "virtual_cohort": "data.virtual",
    "virtual_hearts": "data.virtual_hearts",
}

__all__ = [
    "ArmsFailed",
    "Cohort",
    "InputError",
    "Model",
    "Run",
    "Scan",
    "Scanner",
    "Study",
    "__version__",
    "analyse_rating",
    "bootstrap",
    "compare",
    "demo",
    "dry_run",
    "export",
    "fit_scanner",
    "import_cohort",
    "inspect",
    "predict",
    "prepare_rating",
    "read_scan",
    "reconstruct",
    "register_network",
    "run",
    "serve_rating",
    "simulate",
    "status",
    "virtual_cohort",
    "virtual_hearts",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'scantrial' has no attribute '{name}'")
    return getattr(import_module(f"scantrial.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
