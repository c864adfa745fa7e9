"""Naming what a user's network computes, so that a change to it is trained again."""

import hashlib

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.base.files import digest
from scantrial.data.measurement import Measurement
from scantrial.device import seeded, thread_limit
from scantrial.models.card import ModelCard
from scantrial.models.readers.base import Reader
from scantrial.models.readers.custom import CustomSettings

_PROBE_SLICES = 2


def fingerprint_network(card: ModelCard, coils: int) -> str | None:
    """Return a name that changes with anything that the card's untrained custom network computes.

    No inspection of its code can follow every helper, argument and loaded weight. So it is run on
    fixed random input of the kind that it will train on, and its weights, outputs and gradients
    are named. A reader of scantrial's needs no such name, and gets None.

    Args:
        card: the model, with the protocol that it trains under.
        coils: how many coils its measurements have.
    """
    if not isinstance(card.reader, CustomSettings):
        return None
    try:
        with seeded(0), thread_limit(1):
            reader = card.reader.build(card.reader_shape)
            tensors = _probe(reader, _draw_measurement(card, coils))
    except InputError:
        raise
    except Exception as error:  # The user's code may raise anything.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"the network {card.reader.network!r:.60} failed on this arm's input, with "
            f"{type(error).__name__}: {cause}. Correct the network, or the arm."
        ) from error
    named = {str(number): tensor.detach().contiguous() for number, tensor in enumerate(tensors)}
    return digest(repr(reader), hashlib.sha256(save(named)).hexdigest())


def _draw_measurement(card: ModelCard, coils: int) -> Measurement:
    """Return random samples with the axes, and the lines or trajectory, that the reader gets."""
    protocol = card.protocol
    images = (_PROBE_SLICES, len(protocol.contrasts), protocol.frames)
    if card.reconstruction:
        return Measurement.of_images(torch.rand(*images, *protocol.matrix))
    if protocol.trajectory:
        trajectory = torch.from_numpy(protocol.trajectory.coordinates)
        samples = torch.randn(*images, coils, *trajectory.shape[:2], dtype=torch.complex64)
        return Measurement(samples, protocol.matrix, trajectory=trajectory)
    lines = np.unique(np.concatenate(protocol.masks))
    kspace = torch.randn(*images, coils, protocol.matrix[0], len(lines), dtype=torch.complex64)
    return Measurement.of_lines(kspace, lines, protocol.lines, protocol.matrix)


def _probe(reader: Reader, measurement: Measurement) -> list[Tensor]:
    """Return the reader's initial weights, its outputs in both modes, and its gradients."""
    tensors = [tensor.clone() for tensor in reader.state_dict().values()]
    with torch.no_grad():  # A last layer that starts at zero would hide all before it.
        for parameter in reader.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    for output in (reader.eval()(measurement), reader.train()(measurement)):
        parts = [part for part in (output.logits, output.segmentation) if part is not None]
        tensors.append(torch.cat([part.flatten() for part in parts]))
    tensors[-1].sum().backward()
    return tensors + [weight.grad for weight in reader.parameters() if weight.grad is not None]
