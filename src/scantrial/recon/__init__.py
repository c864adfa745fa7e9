"""Images from k-space. To add a method, add its settings to `ReconstructionSettings`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from scantrial.base.settings import expand_kind
from scantrial.recon.cine import InterpolationSettings
from scantrial.recon.cine_cascade import CascadeSettings
from scantrial.recon.external import ExternalReconstructionSettings
from scantrial.recon.modl import ModlSettings
from scantrial.recon.regularised import SolverSettings
from scantrial.recon.stock import StockSettings
from scantrial.recon.transformer import KMAE_PAPER_PRESET, KMAE_PRESET, TransformerSettings
from scantrial.recon.varnet import SMALL, VarNetSettings
from scantrial.recon.zero_filled import RssSettings

PRESETS: dict[str, Any] = {
    "varnet-small": SMALL,
    "kmae": KMAE_PRESET | {"steps": 3000, "batch_size": 2},
    "kmae-paper": KMAE_PAPER_PRESET | {"learning_rate": 1e-4},
}


def _expand_preset(value: Any) -> Any:
    table = expand_kind(value)
    return PRESETS.get(str(table.get("kind")), {}) | table if isinstance(table, dict) else table


ReconstructionSettings = Annotated[
    RssSettings
    | StockSettings
    | SolverSettings
    | ModlSettings
    | VarNetSettings
    | InterpolationSettings
    | CascadeSettings
    | TransformerSettings
    | ExternalReconstructionSettings,
    Field(discriminator="kind"),
    BeforeValidator(_expand_preset),
]
