"""An arm with every default worked out: its protocol, its reconstruction and its reader."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import TypeAdapter

from scantrial.base.errors import InputError
from scantrial.base.settings import Settings
from scantrial.models.readers import ReaderSettings
from scantrial.models.readers.classifier import BackboneSettings, ClassifierSettings
from scantrial.models.readers.custom import CustomSettings
from scantrial.models.readers.dense import DenseSettings
from scantrial.models.readers.whole_volume import VolumeReaderOptions
from scantrial.models.targets.base import Target
from scantrial.models.targets.binary import BinaryTarget
from scantrial.networks import LAYOUTS
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.sampling import Console, SamplingSettings
from scantrial.recon import ReconstructionSettings
from scantrial.recon.base import NetworkMethod
from scantrial.recon.regularised import SolverSettings
from scantrial.recon.stock import StockSettings
from scantrial.recon.transformer import TransformerForm
from scantrial.recon.zero_filled import RssSettings
from scantrial.training import dense_reader
from scantrial.trial.arm import Arm
from scantrial.trial.study import Study

_READER: TypeAdapter[ReaderSettings] = TypeAdapter(ReaderSettings)
_DEFAULT_SOLVER = SolverSettings(kind="cg-sense")
_SEGMENTER_TRAINING = {"epochs": 20, "batch_size": 2, "learning_rate": 4e-3, "optimiser": "muon"}
# A decoder starts from scratch, and needs far more steps than a pre-trained classifier does.
_DECODER_TRAINING = {"epochs": 20, "batch_size": 8}
# A classifier needs to meet about so many slices if it starts from trained weights.
_SLICES_TO_MEET, _MIN_EPOCHS, _MAX_EPOCHS = 6000, 6, 20
# A classifier's pixels are doubled in size from this matrix on, if the scan measures no more than
# this fraction of the lines, or of k-space's radius.
_MIN_MATRIX_TO_HALVE, _MAX_LINE_FRACTION, _MAX_RADIUS_FRACTION = 192, 0.25, 0.45


def spell_out(
    arm: Arm,
    study: Study,
    targets: Sequence[Target],
    protocols: list[Protocol],
    training_slices: int,
) -> Arm:
    """Return the arm with its defaults filled in.

    Args:
        protocols: the arm's in each split.
        training_slices: the fewest that any split has.
    """
    reconstruction = arm.reconstruction or _default_reconstruction(arm, protocols[0], bool(targets))
    if isinstance(reconstruction, RssSettings):  # That is what having none means.
        reconstruction = None
    if isinstance(reconstruction, TransformerForm) and reconstruction.strip is None:
        strip = reconstruction.default_strip(protocols[0].matrix[0])
        reconstruction = reconstruction.model_copy(update={"strip": strip})
    keys: dict[str, object] = {"coils": protocols[0].coils, "reconstruction": reconstruction}
    if arm.learn and arm.learns_for_image:
        learned_for = arm.learn.reconstruction or arm.reconstruction or _DEFAULT_SOLVER
        budget = {}
        if isinstance(learned_for, NetworkMethod):  # They learn together, and for equally long.
            budget = learned_for.model_dump(include={"steps", "batch_size"})
        update = budget | _stated_keys(arm.learn) | {"reconstruction": learned_for}
        keys["learn"] = arm.learn.model_copy(update=update)
    if not targets:
        return arm.model_copy(update=keys)
    if isinstance(whole_volume_reader := arm.reader or study.reader, VolumeReaderOptions):
        keys |= {"reader": whole_volume_reader, "pooling": arm.pooling or study.pooling or "max"}
        return arm.model_copy(update=keys)
    regions = len(study.segmentation_targets) if arm.outlines else 0
    if _reads_densely(arm, study, targets, protocols[0], bool(regions)):
        reader = _spell_out_dense_reader(arm, study)
    else:
        reader = _spell_out_reader(arm, study, protocols, bool(reconstruction), bool(regions))
    has_patient_level = any(target.level == "patient" for target in targets)
    # A patient-level target, or one structure of several, may be a side of the body, which
    # mirroring would scramble.
    training: dict[str, object] = {"flip": not has_patient_level and regions < 2}
    if isinstance(reader, DenseSettings):
        training |= dense_reader.default_training(training_slices)
    elif not isinstance(reader, ClassifierSettings | CustomSettings):
        training |= _SEGMENTER_TRAINING
    elif regions:
        training |= _DECODER_TRAINING
    elif isinstance(reader, ClassifierSettings):
        training["epochs"] = _classifier_epochs(reader, training_slices)
    training |= _stated_keys(study.training) | _stated_keys(arm.training)
    is_binary = all(isinstance(target, BinaryTarget) for target in targets)
    can_learn_pooling = is_binary and isinstance(reader, ClassifierSettings)
    pooling = arm.pooling or study.pooling
    if has_patient_level and not pooling:
        from_volumes = regions and protocols[0].is_cine
        has_window = is_binary and isinstance(reader, BackboneSettings)
        pooling = "volumes" if from_volumes else "window" if has_window else "mean"
    if (pooling == "learned" and not can_learn_pooling) or (pooling == "volumes" and not regions):
        raise InputError(
            '"learned" pooling needs binary targets alone and a classifier with a backbone, and '
            '"volumes" needs outlines among the targets. Give pooling = "mean".'
        )
    keys |= {"reader": reader, "pooling": pooling}
    return arm.model_copy(update=keys | {"training": study.training.model_copy(update=training)})


def _classifier_epochs(reader: ClassifierSettings, training_slices: int) -> int:
    """A small cohort gets more epochs, and so enough steps. So does a start from scratch."""
    if reader.weights == "none":
        return _MAX_EPOCHS
    return min(max(math.ceil(_SLICES_TO_MEET / training_slices), _MIN_EPOCHS), _MAX_EPOCHS)


def _default_reconstruction(
    arm: Arm, protocol: Protocol, has_reader: bool
) -> ReconstructionSettings | None:
    if has_reader or protocol.partitions or isinstance(arm.sampling, Console):
        return stock_reconstruction(arm.sampling, protocol)
    return _DEFAULT_SOLVER


def stock_reconstruction(
    sampling: SamplingSettings, protocol: Protocol
) -> ReconstructionSettings | None:
    """Return what a scanner would do with these samples, unless a reader takes them as they are."""
    if protocol.partitions:  # The slab is reconstructed as a whole, before any slice is read.
        return None
    if isinstance(sampling, Console):
        if sampling.compressed_sensing:
            return SolverSettings(kind="l1-wavelet")
        if sampling.is_parallel or sampling.partial_fourier < 1:
            return StockSettings(kind="grappa" if sampling.is_parallel else "homodyne")
        return None
    shares_trains = protocol.signal_model and protocol.sequence.echo_train > 1
    needs_even_shots = protocol.trajectory and shares_trains and not protocol.sequence.slab
    return StockSettings(kind="gridding") if needs_even_shots else None


def _reads_densely(
    arm: Arm, study: Study, targets: Sequence[Target], protocol: Protocol, segments: bool
) -> bool:
    """The dense reader is the default wherever it can serve, unless the study asks for another."""
    if arm.reader:
        return isinstance(arm.reader, DenseSettings)
    can_serve = any(target.has_lesion_map for target in targets) and not (
        segments or protocol.is_cine or (arm.pooling or study.pooling) == "learned"
    )
    return study.network_reader.asks_for_dense or (
        can_serve and not study.network_reader.asks_for_classifier
    )


def _spell_out_dense_reader(arm: Arm, study: Study) -> ReaderSettings:
    keys = _study_keys(study, DenseSettings) | _stated_keys(arm.reader) | {"kind": "dense"}
    reader = DenseSettings.model_validate(keys)
    return reader.model_copy(update={"weights": reader.weights or _default_weights(reader)})


def _default_weights(reader: BackboneSettings) -> str:
    return "imagenet" if LAYOUTS[reader.backbone].imagenet else "none"


def _study_keys(study: Study, settings: type[Settings]) -> dict[str, object]:
    """Return the keys of the study's `[reader]` that this kind of reader has."""
    stated = _stated_keys(study.network_reader)
    return {key: stated[key] for key in settings.model_fields if key in stated and key != "kind"}


def _spell_out_reader(
    arm: Arm, study: Study, protocols: list[Protocol], reconstructs: bool, segments: bool
) -> ReaderSettings:
    protocol = protocols[0]
    reads_fixed_lines = not (protocol.trajectory or reconstructs or arm.learns_with_reader)
    default = "unet" if segments else "image"
    default = "cine-cascade" if protocol.is_cine and reads_fixed_lines else default
    reader = arm.reader or _READER.validate_python(study.network_reader.kind or default)
    if not isinstance(reader, ClassifierSettings):
        keys: dict[str, object] = {"weights": reader.weights or "none"}
        if isinstance(reader, TransformerForm) and reader.strip is None:
            keys["strip"] = reader.default_strip(protocol.matrix[0])
        return reader.model_copy(update=keys)
    reader = _READER.validate_python(_study_keys(study, ClassifierSettings) | _stated_keys(reader))
    assert isinstance(reader, ClassifierSettings)
    is_large = min(protocol.matrix) >= _MIN_MATRIX_TO_HALVE
    defaults = {
        "weights": _default_weights(reader),
        "downsample": 2 if is_large and not reconstructs and _is_coarse(arm, protocols) else 1,
    }
    return reader.model_copy(update=defaults | _stated_keys(reader))


def _is_coarse(arm: Arm, protocols: list[Protocol]) -> bool:
    """Whether the arm measures no detail that halving the matrix would lose."""
    if arm.train_rates:
        return max(arm.train_rates) <= _MAX_LINE_FRACTION
    if protocols[0].trajectory is None:
        return all(
            len(p.masks[0]) <= _MAX_LINE_FRACTION * len(p.available_lines) for p in protocols
        )
    return not arm.learns_for_image and all(
        (np.abs(p.coordinates()) <= _MAX_RADIUS_FRACTION * p.readout.edge).all() for p in protocols
    )


def _stated_keys(settings: Settings | None) -> dict[str, object]:
    """Return the keys that a table states, even those that a dump leaves out."""
    keys = settings.model_fields_set if settings else ()
    return {key: value for key in keys if (value := getattr(settings, key)) is not None}
