import numpy as np
import pytest

from scantrial import virtual_cohort
from scantrial.data.virtual import virtual_patient
from scantrial.quality.model import QualityModel


@pytest.fixture(scope="session")
def gate():
    return QualityModel.load()


@pytest.fixture(scope="session")
def clean():
    """A head (slices, rows, columns) with no noise, whose tissue has a mean of 1."""
    tissues = virtual_patient(np.random.default_rng(7), matrix=128, slices=12)[0].tissues
    signal = {"scalp": 1.2, "csf": 0.15, "grey": 1.1, "white": 0.9, "lesion": 1.3}
    images = sum(level * tissues[name][3:9].astype(np.float32) for name, level in signal.items())
    return images / images[images > 0.3].mean()


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    return virtual_cohort(tmp_path_factory.mktemp("heads"), patients=2, matrix=96, slices=4)


@pytest.fixture
def noisy(rng):
    """Rician magnitudes at an SNR in dB. Only a share `kept` of each axis of k-space has noise."""

    def add(images, snr_db, kept=1.0):
        down, across = (np.abs(np.fft.fftfreq(n)) <= kept / 2 for n in images.shape[-2:])
        white = rng.standard_normal((*images.shape, 2)) @ [1, 1j]
        noise = np.fft.ifft2(white * down[:, None] * across)
        noise *= 10 ** (-snr_db / 20) / noise.real.std()
        return np.abs(images + noise).astype(np.float32)

    return add


@pytest.fixture
def jerked():
    """The patient lies 3 pixels further over for the last two fifths of the lines."""

    def move(images):
        late = np.fft.fftfreq(images.shape[-1]) > 0.1
        still, there = (np.fft.fft(own) for own in (images, np.roll(images, 3, axis=-1)))
        return np.fft.ifft(np.where(late, there, still))

    return move
