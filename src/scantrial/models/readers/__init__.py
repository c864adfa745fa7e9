"""Readers turn a Measurement into findings. To add one, add its settings to `ReaderSettings`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from scantrial.base.settings import expand_kind, normalise_keys
from scantrial.models.readers import image, kspace_net, kspace_resnet
from scantrial.models.readers.cine_cascade import CascadeReaderSettings
from scantrial.models.readers.custom import CustomSettings
from scantrial.models.readers.dense import DenseSettings
from scantrial.models.readers.external import ExternalReaderSettings
from scantrial.models.readers.hotelling import HotellingSettings
from scantrial.models.readers.image_mae import ImageMaeSettings
from scantrial.models.readers.transformer import TransformerReaderSettings
from scantrial.models.readers.unet import UNetSettings
from scantrial.recon import transformer

_PRETRAINED = {"pretraining": {"steps": 2000}}
_SIZE = ("width", "layers", "heads", "decoder_layers")
PRESETS: dict[str, Any] = {
    "kspace-net-paper": kspace_net.PAPER,
    "densenet-paper": image.PAPER,
    "kspace-resnet": kspace_resnet.PAPER,
    "kmae": transformer.KMAE_PRESET | _PRETRAINED,
    "kmae-paper": transformer.KMAE_PAPER_PRESET
    | {"pretraining": {"steps": 2000, "learning_rate": 1e-4}},
    "image-mae": {key: transformer.KMAE_PRESET[key] for key in _SIZE} | _PRETRAINED,
}


def _with_preset(value: Any) -> Any:
    table = expand_kind(value)
    if not isinstance(table, dict):
        return table
    preset = PRESETS.get(str(table.get("kind")), {})
    if isinstance(pretraining := table.get("pretraining"), dict):
        table["pretraining"] = preset.get("pretraining", {}) | normalise_keys(pretraining)
    return {"kind": "image"} | preset | table


ReaderSettings = Annotated[
    image.ImageSettings
    | DenseSettings
    | kspace_net.KSpaceNetSettings
    | kspace_resnet.KSpaceResNetSettings
    | UNetSettings
    | CascadeReaderSettings
    | TransformerReaderSettings
    | ImageMaeSettings
    | CustomSettings
    | ExternalReaderSettings
    | HotellingSettings,
    Field(discriminator="kind"),
    BeforeValidator(_with_preset),
]
