import numpy as np
import pytest
import torch

from benchmarks.coil_arrays import with_simulated_coils
from benchmarks.fastmri_files import fft2, rss
from scantrial import InputError, Scan, reconstruct
from scantrial.data.coil_arrays import compress, emulate_single_coil
from scantrial.physics.espirit import calibration_region, espirit
from scantrial.physics.fourier import to_image
from scantrial.physics.grappa import grappa
from scantrial.physics.gridding import adjoint_nufft


def scan_of(images):
    return Scan.from_kspace(fft2(images)[:, None, None])


def test_compression_keeps_the_largest_singular_values(coil_images):
    images = coil_images(30, 24, coils=8, slices=2)
    singular = np.linalg.svd(images.swapaxes(0, 1).reshape(8, -1), compute_uv=False)
    virtual_coils = compress(scan_of(images), 3).kspace
    norms = np.sqrt((abs(virtual_coils) ** 2).sum((0, 1, 2, 4, 5)))
    np.testing.assert_allclose(norms, singular[:3], 1e-4)


def test_the_emulated_coil_is_a_mix_that_beats_least_squares(coil_images):
    images = coil_images(30, 24, coils=6)
    pixels, target = images.reshape(6, -1).T, rss(images).ravel()
    emulated = emulate_single_coil(scan_of(images)).coil_images(0).numpy().ravel()
    np.testing.assert_allclose(pixels @ np.linalg.lstsq(pixels, emulated)[0], emulated, atol=1e-3)

    def distance(mix):
        return np.linalg.norm(np.sqrt(abs(mix)) - np.sqrt(target)) / np.sqrt(target.sum())

    assert distance(emulated) < min(0.05, distance(pixels @ np.linalg.lstsq(pixels, target)[0]))


def test_simulated_coils_keep_the_image_and_see_different_sides(cohort, assert_close):
    scan = cohort.scan(0)
    array = with_simulated_coils(scan, 4)
    assert_close(array.image(), scan.image())
    magnitudes = array.coil_images(4)[0, 0].abs()
    assert magnitudes[0, 20:].sum() > 1.5 * magnitudes[0, :20].sum()
    assert magnitudes[2, :20].sum() > magnitudes[0, :20].sum()


@pytest.mark.parametrize(("rows", "columns", "coils"), [(48, 41, 4), (37, 50, 16)])
def test_espirit_recovers_known_maps(coil_images, rows, columns, coils, assert_close):
    images = coil_images(rows, columns, coils)
    maps = espirit(torch.from_numpy(1e-6 * fft2(images[0]))).numpy()
    inside = rss(images[0]) > 0
    assert (np.abs((maps.conj() * images[0]).sum(0))[inside] / rss(images[0])[inside]).min() > 0.99
    assert_close(reconstruct(scan_of(images), method="espirit"), rss(images), within=0.01)


def test_espirit_uses_only_a_fully_sampled_centre():
    kspace = torch.ones(2, 40, 40, dtype=torch.complex64)
    kspace[..., :15:2] = kspace[..., 25::2] = 0
    assert calibration_region(kspace).shape == (2, 24, 10)
    kspace[..., ::2] = 0
    with pytest.raises(InputError, match="fully sampled centre"):
        espirit(kspace)


def test_espirit_agrees_with_bart_on_a_real_brain(shared, tool, read_cfl, tmp_path):
    path = shared / "raw_kspace/brain_8coil_poisson.npy"
    (tmp_path / "k.hdr").write_text("# Dimensions\n230 180 1 8\n")
    np.load(path).transpose(0, 2, 1).tofile(tmp_path / "k.cfl")
    tool("bart ecalib -m1 k maps")
    reconstruct(path, maps=tmp_path / "maps.npy")
    our_maps, bart_maps = np.load(tmp_path / "maps.npy"), read_cfl("maps").transpose(2, 0, 1)
    inside = [maps.any(axis=0) for maps in (our_maps, bart_maps)]
    agreement = np.abs((our_maps.conj() * bart_maps).sum(axis=0))[inside[0] & inside[1]]
    print("espirit", agreement.mean(), np.percentile(agreement, 1), np.mean(inside[0] == inside[1]))
    assert agreement.mean() > 0.999 and np.percentile(agreement, 1) > 0.99
    assert np.mean(inside[0] == inside[1]) > 0.98


def test_grappa_fills_skipped_lines_and_leaves_measured_ones(coil_images):
    full = torch.from_numpy(fft2(coil_images(48, 48, coils=8)))
    half = full * (torch.arange(48) % 2 == 0)
    filled = grappa(half, full[0, ..., 16:32])
    assert torch.equal(filled[..., ::2], full[..., ::2])
    assert (filled - full).norm() < 0.05 * (half - full).norm()


def test_the_adjoint_dft_on_grid_points_is_the_inverse_fft():
    kspace = torch.randn(2, 7, 6, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    grid = torch.cartesian_prod(torch.arange(7.0) - 3, torch.arange(6.0) - 3)
    torch.testing.assert_close(
        adjoint_nufft(kspace.flatten(1), grid, (7, 6)), to_image(kspace), atol=3e-4, rtol=0
    )
