"""The physical scanner, against closed forms."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import scantrial
from scantrial import InputError, Scan, Scanner
from scantrial.data.virtual import virtual_patient
from scantrial.physics.magnet import Magnet
from scantrial.physics.off_resonance import fit_time_segments, phase_factors
from scantrial.physics.relaxation import relaxation_at
from scantrial.physics.thick_slices import slice_centres, slice_profile
from scantrial.protocol.gradients import GradientLimits, Readout
from scantrial.protocol.sampling import Spiral
from scantrial.protocol.scanner import preset_names

FLAIR = {"tr_ms": 6000, "te_ms": 60, "ti_ms": 1500}


def cylinder(slices=40, size=96):
    """Uniform, with 2 mm voxels."""
    disc = np.hypot(*(np.indices((size, size)) - size // 2)) < 0.4 * size
    return Scan.from_image(np.tile(700.0 * disc, (slices, 1, 1)), np.diag([2.0, 2, 2, 1]))


def measured_snr(**keys):
    scanner = Scanner(**{"field_t": 0.5, "sensitivity": 2, "voxel_mm": (2, 2, 4)} | keys)
    first, second = (
        scantrial.simulate(cylinder(), scanner, seed=n).image()[:, 0, 0] for n in (0, 1)
    )
    middle = (slice(None), *[slice(n // 4, 3 * n // 4) for n in first.shape[1:]])
    return first[middle].mean() / (first - second)[middle].std() * math.sqrt(2)


@pytest.mark.parametrize(
    ("keys", "voxel_mm3", "sampling_s"),
    [
        ({}, 16, 96 * 0.005),
        ({"voxel_mm": (2, 2, 8)}, 32, 96 * 0.005),
        ({"voxel_mm": (4, 3, 4)}, 48, 64 * 0.005),
        ({"sequence": {"averages": 3}}, 16, 3 * 96 * 0.005),
        ({"sequence": {"readout_ms": 12}}, 16, 96 * 0.012),
        ({"sequence": {"slab": True}}, 16, 20 * 96 * 0.005),
    ],
)
def test_snr_follows_voxel_volume_and_the_root_of_sampling_time(keys, voxel_mm3, sampling_s):
    assert measured_snr(**keys) == pytest.approx(2 * voxel_mm3 * sampling_s**0.5, rel=0.05)


def test_snr_is_linear_in_field_above_0_3_t_and_steeper_below():
    snr = {field: Scanner(field_t=field).full_scan_snr(1, 1) for field in (0.05, 0.1, 1.5, 3)}
    assert (snr[0.1] / snr[0.05], snr[3] / snr[1.5]) == pytest.approx((2**1.75, 2))


def test_the_sources_own_noise_counts_towards_the_scanners(rng):
    clean = cylinder(8).image()[:, 0, 0]
    noisy = Scan.from_image(np.abs(clean + rng.normal(0, 700 / 25, clean.shape)))
    image = scantrial.simulate(noisy, Scanner(snr=20)).image()[:, 0, 0, 30:66, 30:66]
    assert image.mean() / image.std() == pytest.approx(20, rel=0.05)


@pytest.mark.parametrize("field", [0.064, 3])
def test_fluid_is_nulled_at_the_predicted_inversion_time(field):
    scan = cylinder(2)
    tissue = (scan.image()[:, 0, 0] > 350).astype(np.float16)
    fluid = tissue * (np.arange(96) < 48)
    scan = replace(scan, tissues={"white": tissue - fluid, "csf": fluid})
    t1 = relaxation_at(field)["csf"].t1_ms
    null = t1 * math.log(2 / (1 + math.exp(-6000 / t1)))

    def fluid_over_white(ti_ms):
        scanner = Scanner(field_t=field, sequence=FLAIR | {"ti_ms": ti_ms})
        image = scantrial.simulate(scan, scanner, noise=False).image()[0, 0, 0]
        return image[40:56, 24:40].mean() / image[40:56, 56:72].mean()

    assert fluid_over_white(null) < 0.01
    assert min(fluid_over_white(null - 200), fluid_over_white(null + 200)) > 0.15


def test_published_relaxation_times_come_back_at_their_fields():
    assert relaxation_at(0.55)["grey"][1:] == pytest.approx((717, 112))
    assert 254 < relaxation_at(0.3)["white"].t1_ms < 493


@pytest.mark.parametrize("vertical", [False, True])
def test_off_resonance_matches_the_signal_equation_written_out(vertical, rng, apart):
    readout = Readout((24, 24), (200.0, 200.0), 4.0, GradientLimits(25, 200))
    trajectory = Spiral(kind="spiral", shots=2, samples=200).design(readout, None)
    magnet, dwell, height = Magnet(0.01, 80, vertical), readout.dwell_s(200), 0.06
    gradient = np.gradient(trajectory / 0.2, dwell, axis=0) / 42.576e6
    time = np.arange(200) * dwell
    parts = fit_time_segments(magnet, gradient, time, (24, 24), np.array([0.2, 0.2]))

    u, v = (np.indices((24, 24)).reshape(2, -1, 1, 1) - 12) / 24 * 0.2
    gu, gv = gradient.transpose(2, 0, 1)
    # Bernstein's form, with z along the field.
    x, y, z, gx, gy, gz = (v, height, u, gv, 0, gu) if vertical else (u, v, height, gu, gv, 0)
    tesla = ((gx * z - gz * x / 2) ** 2 + (gy * z - gz * y / 2) ** 2) / (2 * 0.01) + 0 * u
    cycles = 42.576e6 * dwell * (np.cumsum(tesla, axis=1) - tesla[:, :1])
    assert cycles.max() > 0.2
    cycles += 80 * (u**2 - (v**2 + height**2) / 2) / 0.1**2 * time[:, None]
    phases = torch.einsum("np,nst->pst", parts.images.flatten(1), parts.weights)
    phases = phases * phase_factors(height**2 * parts.cycles_per_m2)
    assert apart(phases, np.exp(-2j * np.pi * cycles)) < 0.01


def test_an_uneven_field_shifts_a_point_along_the_readout_by_its_offset_over_the_bandwidth():
    image = np.exp(-(np.hypot(*(np.indices((96, 96)) - [[[78]], [[48]]])) ** 2) / 4)[None]
    scan = Scan.from_image(image, np.diag([2.0, 2, 5, 1]))
    scanner = Scanner(inhomogeneity_hz=1000, sequence={"kind": "spin-echo"})
    shown = scantrial.simulate(scan, scanner).image()[0, 0, 0] ** 4
    offset_hz = 1000 * (60 / 100) ** 2
    assert np.average(np.arange(96), weights=shown.sum(axis=1)) == pytest.approx(
        78 + offset_hz * 0.005, abs=0.1
    )


def test_a_thick_slice_averages_the_thin_ones_within_it():
    weights = slice_profile(10, slice_centres(10, 2.5), 2.5, 0)
    np.testing.assert_allclose(weights[0], [0.4, 0.4, 0.2] + [0] * 7, atol=1e-5)
    np.testing.assert_allclose(weights.sum(axis=0), 0.4, atol=1e-5)


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_names_its_sources_and_simulates(name, rng):
    scan = virtual_patient(rng, matrix=160, slices=8)[0]
    simulated = scantrial.simulate(scan, name.upper())
    assert Scanner(preset=name).resolved().sources
    middle = simulated.image()[4, 0, 0]
    assert middle[len(middle) // 3 : -len(middle) // 3].mean() > 3 * middle[:8, :8].mean()


def test_a_scanners_file_reads_back_the_same_and_mistakes_are_named(tmp_path):
    scanner = Scanner(preset="64mT", snr=12, name='a "b" \N{MICRO SIGN}').resolved()
    scanner.write(tmp_path / "mine.toml")
    assert Scanner(preset="mine.toml").resolved(tmp_path) == scanner
    with pytest.raises(InputError, match="Did you mean '64mT'"):
        Scanner(preset="65mT").resolved()
    (tmp_path / "mine.toml").write_text("version = 2")
    with pytest.raises(InputError, match="newer scantrial"):
        Scanner(preset="mine.toml").resolved(tmp_path)


def test_one_key_of_a_presets_table_leaves_the_others_alone():
    sequence = Scanner(preset="64mT", sequence={"averages": 4}).resolved().sequence
    assert (sequence.averages, sequence.tr_ms, sequence.slab) == (4, 4000, True)
    assert Scanner(preset="64mT-paper", empirical={"grain": 1}).resolved().empirical.brain_only


def test_a_slab_presets_snr_does_not_depend_on_how_many_slices_the_file_has():
    images = [
        scantrial.simulate(cylinder(n), "64mT").image()[0, 0, 0, 30:66, 30:66] for n in (3, 40)
    ]
    assert images[0].std() == pytest.approx(images[1].std(), rel=0.1)
