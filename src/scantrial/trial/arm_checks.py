"""The mistakes in an arm that only the cohort, or the other arms, can show."""

from collections.abc import Mapping, Sequence

import torch

from scantrial.base.errors import InputError, prefix_errors, suggest
from scantrial.data.cohort import Cohort
from scantrial.data.identity import was_seen
from scantrial.models.card import ModelCard
from scantrial.models.model import Model
from scantrial.models.starting_weights import StartingWeights
from scantrial.models.targets.base import Target
from scantrial.models.targets.binary import BinaryTarget
from scantrial.models.targets.segmentation import SegmentationTarget
from scantrial.protocol import masks
from scantrial.protocol.compatibility import check_samples
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.sampling import Learned, Loupe, Searched
from scantrial.recon.maps import check_centre
from scantrial.trial.arm import Arm
from scantrial.trial.subset import Subset


def check_answers(
    answered: Sequence[Target], targets: Sequence[Target], is_reference: bool
) -> None:
    if len(answered) < len(targets) and (is_reference or not answered):
        raise InputError(
            "the reference must answer every target, and any arm one. Leave out outlines = false."
        )


def check_reader(card: ModelCard, matrix: tuple[int, int], weights: StartingWeights | None) -> None:
    """The reader must take this matrix, and its starting weights must fit it."""
    if card.reader:
        card.reader.check(card.reader_shape, matrix)
    if weights:
        with prefix_errors("reader.weights"):
            weights.load_into(Model(card).require_reader())


def check_volume_reader(arm: Arm, targets: Sequence[Target]) -> None:
    """A reader that is not trained has one map to answer with, and can teach a sampling nothing."""
    assert arm.reader is not None
    name = f"the {arm.reader.kind} reader"
    if (
        arm.start_from
        or arm.train_rates
        or arm.learns_with_reader
        or isinstance(arm.sampling, Searched)
    ):
        raise InputError(
            f"{name} is not trained, so it takes no start_from or train_rates, and no sampling is "
            "searched or learned for it. Give a fixed sampling, or another reader."
        )
    if arm.reader.weights not in (None, "none"):
        raise InputError(f"{name} starts from no weights. Leave them out.")
    if arm.pooling in ("learned", "volumes"):
        raise InputError(f'{name} has no "{arm.pooling}" pooling. Give "max", "window" or "mean".')
    binary = [target for target in targets if isinstance(target, BinaryTarget)]
    has_others = not all(isinstance(t, BinaryTarget | SegmentationTarget) for t in targets)
    if has_others or sum(target.level == "slice" for target in binary) > 1:
        raise InputError(
            f"{name} gives one map, which answers one binary target of slices, binary targets of "
            "patients, and masks. Leave the other targets to another study."
        )


def check_maps_lesions(card: ModelCard) -> None:
    """A lesion-level endpoint needs lesions to find, and a reader that maps them."""
    if not card.mapped_targets:
        raise InputError(
            "a lesion-level endpoint needs a binary target with segmentations or boxes. Import the "
            "cohort with a 'mask' column, or leave the endpoint out."
        )
    if not (card.reader and card.reader.maps_lesions):
        raise InputError(
            "a lesion-level endpoint needs a lesion map, and this arm's reader makes none. Give it "
            'reader = "dense", or leave the endpoint out.'
        )


def check_scans(arm: Arm, protocols: Sequence[Protocol], cohort: Cohort, members: list[int]) -> int:
    """Every scan must be a full one that gives this arm's samples. Return the most coils of any."""
    if arm.train_rates:
        _check_rates(arm.train_rates, protocols[0])
    if arm.lesion_contrast < 1 and not any(cohort.members[index].scan.lesion for index in members):
        raise InputError("lesion_contrast needs outlines. Import the cohort with a 'mask' column.")
    full_protocols, max_coils = {protocol.fully_sampled() for protocol in protocols}, 1
    for index in members:
        scan = cohort.scan(index)
        with prefix_errors(f"the scan from {cohort.members[index].source}"):
            for name in arm.contrasts:
                if isinstance(name, str) and not scan.contrasts:
                    raise InputError(f"it has no contrast named '{name}'. Give an index.")
            max_coils = max(max_coils, *(check_samples(full, scan) for full in full_protocols))
    needs_maps = arm.learns_for_image or (arm.reconstruction and arm.reconstruction.needs_coil_maps)
    if max_coils > 1 and needs_maps:
        _check_coil_calibration(arm, protocols[-1])
    return max_coils


def check_test_patients_unseen(card: ModelCard, tested: Subset) -> None:
    for part, seen in {"scanner": card.protocol.scanner.seen, "weights' model": card.seen}.items():
        if any(was_seen(tested.cohort.members[index], seen) for index in tested.members):
            raise InputError(
                f"its {part} was fitted to scans of patients whom this study tests. Fit it to "
                "other patients, or leave those out of the cohort."
            )


def check_start_from(name: str, card: ModelCard, earlier_cards: Mapping[str, ModelCard]) -> None:
    def weight_shapes(of: ModelCard) -> dict[str, torch.Size]:
        weights = Model(of).require_reader().state_dict()
        return {key: tensor.shape for key, tensor in weights.items()}

    if name not in earlier_cards:
        hint = suggest(name, earlier_cards) if earlier_cards else ""
        raise InputError(f"start_from: no arm '{name}' stands above this one. {hint}")
    if weight_shapes(card) != weight_shapes(earlier_cards[name]):
        raise InputError(f"start_from: '{name}' has another kind of reader. Match them.")


def _check_rates(rates: tuple[float, float], protocol: Protocol) -> None:
    count = len(protocol.masks[0])
    fewest, most = (masks.line_budget(rate, protocol.available_lines) for rate in sorted(rates))
    if not fewest <= count <= most:
        raise InputError(
            f"train_rates give {fewest} to {most} lines, and it has {count}. Widen them."
        )


def _check_coil_calibration(arm: Arm, protocol: Protocol) -> None:
    """Every mask that the reconstruction will meet must hold the centre of k-space."""
    lines, count = protocol.available_lines, len(protocol.masks[0])
    if isinstance(arm.sampling, Loupe):  # It keeps the centre, if it can.
        protocol = protocol.with_masks([masks.centre(lines, count)])
    elif arm.train_rates or isinstance(arm.sampling, Searched | Learned):
        # Of a random mask, only the central block is certain.
        count = masks.line_budget(min(arm.train_rates), lines) if arm.train_rates else count
        block = masks.block_size(count, arm.centre_share)
        protocol = protocol.with_masks([masks.centre(lines, max(block, 1))])
    for image in range(len(protocol.masks)):
        check_centre(torch.from_numpy(protocol.coordinates(image)))
