"""What a reader's outputs mean, and the loss of each kind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional

from scantrial.learning.examples import Truth
from scantrial.learning.sharing import summed


class Head(BaseModel, frozen=True):
    """A class has a logit for each of its values. A number has one, in `sd` from its `mean`."""

    kind: Literal["number", "class"]
    width: int = 1
    mean: float = 0
    sd: float = 1


@dataclass(frozen=True)
class Task:
    """Truth's columns, and the logits, are the `binary` findings' and then the `heads`'.

    Any further columns of truth say whether a slice has a structure to outline.
    """

    binary: int
    heads: Sequence[Head] = ()

    @property
    def columns(self) -> int:
        return self.binary + len(self.heads)

    @property
    def width(self) -> int:
        return self.binary + sum(head.width for head in self.heads)

    def spans(self) -> Iterator[slice]:
        """Each head's logits."""
        start = self.binary
        for head in self.heads:
            yield slice(start, start := start + head.width)

    def yes_or_no(self, truth: Truth) -> Truth:
        return np.delete(truth, slice(self.binary, self.columns), axis=1)

    def loss(self, logits: Tensor, truth: Tensor) -> Tensor:
        """(batch,) summed over each slice's known targets. That of a number is Huber's."""
        total = negative_log_likelihood(logits[:, : self.binary], truth[:, : self.binary])
        for head, span, known in zip(
            self.heads, self.spans(), truth.T[self.binary :], strict=False
        ):
            own, given = logits[:, span], known.nan_to_num()
            if head.kind == "class":
                loss = functional.cross_entropy(own, given.long(), reduction="none")
            else:
                loss = functional.huber_loss(own[:, 0], (given - head.mean) / head.sd, "none")
            total = total + loss * known.isfinite()
        return total


def negative_log_likelihood(logits: Tensor, truth: Tensor) -> Tensor:
    """(batch,) in nats, summed over each slice's known binary targets."""
    loss = functional.binary_cross_entropy_with_logits(logits, truth.nan_to_num(), reduction="none")
    return (loss * truth.isfinite()).sum(dim=1)


def outline_loss(logits: Tensor, classes: Tensor, omitted: Tensor) -> Tensor:
    """Cross-entropy plus soft Dice over the batch.

    Args:
        logits: (batch, frames, background and structures, rows, columns).
        classes: (batch, frames, rows, columns), -1 where nobody outlined.
        omitted: (batch, frames, structures) which were left undrawn, and so lie in background.
    """
    numbers = torch.arange(logits.shape[2], device=logits.device).view(-1, 1, 1)
    chances, known = logits.contiguous().softmax(dim=2), (classes >= 0)[:, :, None]
    true, omitted = classes[:, :, None] == numbers, functional.pad(omitted, (1, 0))[..., None, None]
    likelihood = (chances * (true | (omitted & true[:, :, :1]))).sum(dim=2, keepdim=True)
    entropy = -summed(((likelihood + 1e-12).log() * known).sum()) / summed(known.sum()).clamp_min(1)
    found, true, over = (chances * (known & ~omitted))[:, :, 1:], true[:, :, 1:], (0, 1, 3, 4)
    dice = (2 * summed((found * true).sum(over)) + 1) / (
        summed(found.sum(over) + true.sum(over)) + 1
    )
    return entropy + 1 - dice.mean()
