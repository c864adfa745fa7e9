"""A short signature of a scan's anatomy, which survives re-export and tells it from other scans.

Each slice is shrunk to 32 x 32 pixels, reduced to its fine detail and evened out in contrast. Its
code is the signs of its products with 256 fixed random patterns, so the fraction of bits in which
two codes differ is the angle between the two slices over pi (Charikar's SimHash). The patterns are
32, each in the 8 ways that a square can be flipped and rotated: flipping or transposing a slice
only reorders the eight 32-bit words of its code.

32 bytes a slice are too few to rebuild its picture from. They do let someone who already has a scan
test whether it is the one, which is their purpose.
"""

import base64
import hashlib
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray

from scantrial.data.scan import Scan

Codes = NDArray[np.uint32]  # (..., 8)

# Stored signatures depend on all of these: a change needs another PREFIX.
PREFIX = "anatomy1:"
PATTERN = PREFIX + r"(?:[A-Za-z0-9+/]{43}=){2,}"
_PIXELS = 32  # along each side of a thumbnail
_WORDS = 8
_BITS = 256
_COIL_IMAGE_PIXELS = 128

# Fractions of differing bits. Unrelated slices give 0.5, and the most alike of different patients
# 0.125; docs/cohorts.md has the measurements.
MAX_DISTANCE = 0.10
MAX_DISTANCE_OF_FEW = 0.06  # where fewer than MIN_SLICES codes are the whole evidence
MIN_SLICES = 3


@dataclass(frozen=True, eq=False)
class Signature:
    """The codes of a scan's slices, and of their mean, which thicker slices leave unchanged.

    Attributes:
        mean: (8,) words.
        slices: (slices, 8) words, for each contrast's slices that show anatomy.
    """

    mean: Codes
    slices: Codes

    @classmethod
    def of(cls, scan: Scan) -> Self | None:
        """Compute the signature of a scan's first frame, or None if its images are featureless."""
        thumbnails = np.stack([_shrink_slice(scan, index) for index in range(scan.slices)], axis=1)
        thumbnails /= np.abs(thumbnails).max(axis=(1, 2, 3), keepdims=True).clip(min=1e-300)
        details = thumbnails - _blur(thumbnails, 1)
        strength = details.std(axis=(2, 3))
        # Nearly empty slices can be the same in different patients.
        shows_anatomy = strength > np.maximum(0.1 * strength.max(axis=1, keepdims=True), 1e-4)
        if not shows_anatomy[0].any():
            return None
        return cls(_encode(details[0].mean(axis=0)), _encode(details[shows_anatomy]))

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Read what `to_text` wrote, which matches `PATTERN`."""
        parts = text.removeprefix(PREFIX).split("=")[:-1]
        content = b"".join(base64.b64decode(f"{part}=") for part in parts)
        codes = np.frombuffer(content, "<u4").reshape(-1, _WORDS)
        return cls(codes[0], codes[1:])

    def to_text(self, max_slices: int | None = None) -> str:
        """Write the signature as one word, with at most `max_slices` evenly spaced slices."""
        count = min(len(self.slices), max_slices or len(self.slices))
        chosen = np.linspace(0, len(self.slices) - 1, count).round().astype(int)
        codes = (self.mean, *self.slices[chosen])
        return PREFIX + "".join(base64.b64encode(code.tobytes()).decode() for code in codes)

    def matches(self, other: "Signature") -> bool:
        """Return whether both are of one scan: their means agree, or a quarter of the slices do."""
        if distances(self.mean[None], other.mean[None]).min() <= MAX_DISTANCE_OF_FEW:
            return True
        shorter, longer = sorted((self.slices, other.slices), key=len)
        nearest = np.sort(distances(shorter, longer).min(axis=2), axis=1)
        count = max(MIN_SLICES, len(shorter) // 4)
        limit = MAX_DISTANCE if len(shorter) >= MIN_SLICES else MAX_DISTANCE_OF_FEW
        return bool(nearest[:, :count].mean(axis=1).min() <= limit)


def distances(first: Codes, second: Codes) -> NDArray[np.float64]:
    """Return the fraction of bits that differ, with `first` in each of its eight orientations.

    Args:
        first: (m, 8) codes.
        second: (n, 8) codes.

    Returns:
        (8, m, n) fractions.
    """
    # Words are compared in pairs, as 64-bit integers, which halves the work.
    oriented = np.ascontiguousarray(first[:, _word_orders()].swapaxes(0, 1)).view(np.uint64)
    others = np.ascontiguousarray(second).view(np.uint64)
    differing = np.zeros((*oriented.shape[:2], len(others)), np.uint16)
    for word in range(others.shape[1]):
        differing += np.bitwise_count(oriented[:, :, word, None] ^ others[:, word])
    return differing / _BITS


def orientations(image: NDArray[Any]) -> list[NDArray[Any]]:
    """Return (..., rows, columns) in the eight ways that it can be flipped and transposed."""
    return [
        oriented[..., ::down, ::across]
        for oriented in (image, image.swapaxes(-1, -2))
        for down in (1, -1)
        for across in (1, -1)
    ]


def _shrink_slice(scan: Scan, index: int) -> NDArray[np.float64]:
    """Return (contrasts, 32, 32) of one slice's first frame."""
    if scan.trajectory is not None or scan.coils == scan.frames == 1:
        image = scan.image([index])[0, :, 0]
    else:
        image = _low_resolution_image(scan, index)
    down, across = map(_shrinking_matrix, image.shape[1:])
    return np.asarray(down @ image @ across.T, dtype=float)


@cache
def _shrinking_matrix(length: int) -> NDArray[np.float32]:
    """Return (32, length) weights that keep the 32 slowest cosines, alike from either end."""
    frequencies, positions = np.arange(min(length, _PIXELS)), np.arange(length) + 0.5
    spectra = np.cos(np.pi * np.outer(frequencies, positions) / length) / length
    return scipy.fft.idct(spectra, n=_PIXELS, axis=0).astype(np.float32)


def _low_resolution_image(scan: Scan, index: int) -> NDArray[np.float32]:
    """Return (contrasts, rows, columns). Coils are combined at low resolution, which is quick."""
    import torch  # Opening a cohort reads signatures, and should not wait for it.

    from scantrial.physics.coils import root_sum_of_squares
    from scantrial.physics.fourier import to_image, to_kspace

    kspace = scan.kspace[index, :, 0]
    rows, columns = map(_central_samples, scan.matrix, scan.image_shape)
    coils = to_image(torch.tensor(kspace[..., rows, columns]).to(torch.complex128))
    padded = torch.zeros((len(kspace), *scan.matrix), dtype=torch.complex128)
    padded[..., rows, columns] = to_kspace(root_sum_of_squares(coils).to(torch.complex128))
    return scan.cropped(to_image(padded).real).float().numpy()


def _central_samples(samples: int, pixels: int) -> slice:
    """Return the part of a k-space axis that puts 128 pixels across an image of `pixels`."""
    half = _COIL_IMAGE_PIXELS * samples // pixels // 2
    return slice(max(samples // 2 - half, 0), samples // 2 + half)


def _blur(images: NDArray[np.float64], sigma_pixels: float) -> NDArray[np.float64]:
    return scipy.ndimage.gaussian_filter(images, sigma_pixels, axes=(-2, -1))


def _encode(details: NDArray[np.float64]) -> Codes:
    """Return the codes (..., 8) of (..., 32, 32)."""
    # The scalp has the strongest edges and is much the same in everyone, so contrast is evened
    # out, and the middle of the image counts for more.
    power = _blur(details**2, 1.5)
    equalised = details / np.sqrt(power + 0.1 * power.mean(axis=(-2, -1), keepdims=True) + 1e-30)
    position = (np.arange(_PIXELS) + 0.5) / _PIXELS - 0.5
    weighted = equalised * np.exp(-(position[:, None] ** 2 + position**2) / (2 * 0.25**2))
    signs = weighted.reshape(*details.shape[:-2], -1) @ _patterns().T > 0
    return np.packbits(signs, axis=-1).view("<u4")


@cache
def _patterns() -> NDArray[np.float64]:
    """Return (256, 1024) signs. They come from a hash, as NumPy's random streams may change."""
    count = _BITS // _WORDS
    stream = hashlib.shake_256(PREFIX.encode()).digest(count * _PIXELS**2 // 8)
    signs = 2.0 * np.unpackbits(np.frombuffer(stream, np.uint8)) - 1
    return np.stack(orientations(signs.reshape(count, _PIXELS, _PIXELS))).reshape(_BITS, -1)


@cache
def _word_orders() -> NDArray[np.int64]:
    """Return (8, 8): for each orientation of a slice, the order that its code's words take."""
    squares = orientations(np.arange(4).reshape(2, 2))
    known = [square.tolist() for square in squares]
    return np.array(
        [
            [known.index(oriented.tolist()) for oriented in orientations(square)]
            for square in squares
        ]
    ).T
