"""What an arm's settings cost it: contrast, noise and time."""

import nibabel
import numpy as np
import pytest
import torch

import scantrial
from scantrial import InputError, Study
from scantrial.data.loader import load_source
from scantrial.protocol.tissues import LESION, WHITE
from scantrial.simulation.augmentation import Augmentation
from scantrial.simulation.forward import measure_slices, simulate
from scantrial.simulation.preparation import prepare
from scantrial.simulation.tissue_signals import reference_images
from scantrial.trial.plan import make_plan

FLAIR = {"kind": "flair", "tr_ms": 9000, "te_ms": 100, "ti_ms": 2480, "dummy_shots": 1}


def protocols(cohort, arm, **tables):
    """Return the reference's protocol and the arm's."""
    arms = {"full": {"sampling": "full"}, "other": {"sampling": "full"} | arm}
    usual = {"targets": ["lesion"], "reference": "full", "test_share": 0.4, "arms": arms}
    plan = make_plan(Study(**usual | tables, reader={"backbone": "resnet-small"}), cohort)
    return [plan.arms[name].cards[0].protocol for name in arms]


@pytest.fixture(scope="module")
def unmapped(tmp_path_factory):
    """Virtual patients as images alone, as a hospital's would be."""
    folder = tmp_path_factory.mktemp("unmapped")
    virtual = scantrial.virtual_cohort(
        folder / "virtual", patients=8, matrix=96, slices=4, healthy_share=0
    )
    rows = ["patient,image,mask"]
    for index in range(8):
        volumes = virtual.scan(index).image()[:, 0, 0], virtual.segmentation(index)[:, 0]
        for name, volume in zip(("image", "mask"), volumes, strict=True):
            image = nibabel.Nifti1Image(volume.transpose(1, 2, 0), virtual.scan(index).affine)
            nibabel.save(image, folder / f"{name}{index}.nii")
        rows.append(f"p{index},image{index}.nii,mask{index}.nii")
    (folder / "manifest.csv").write_text("\n".join(rows))
    return scantrial.import_cohort(folder / "manifest.csv", folder / "cohort")


def image_of(scan, protocol, index=2):
    measurement, _ = measure_slices(prepare(scan, protocol).slices([index]), protocol)
    return measurement.select(0, 0).coil_images()[0].norm(dim=0)


def measured_snr(scan, protocol):
    """Return the brain's mean signal over the SD of the noise in a sample, over many draws."""
    source = load_source(prepare(scan, protocol).slices([4] * 12), protocol.matrix)
    noisy = simulate(source, protocol, np.random.default_rng(0)).samples
    clean = simulate(source, protocol.without_noise(), np.random.default_rng(0))
    image = clean.select(0, 0).coil_images()[0, 0].abs()
    quarter = len(image) // 4
    level = image[quarter : 3 * quarter + 1, quarter : 3 * quarter + 1].mean()
    return float(level / torch.view_as_real(noisy - clean.samples).std())


@pytest.mark.parametrize(
    ("arm", "ratio"),
    [
        ({"sequence": {"averages": 4}}, 2),
        ({"sequence": {"bandwidth_hz": 800}}, 0.5),
        ({"scanner": {"voxel_mm": [11.2, 11.2, 10.5]}}, 4 * 0.5**0.5),
        ({"scanner": {"voxel_mm": [5.6, 5.6, 21]}}, 2),
    ],
)
@pytest.mark.parametrize("noise", [{"snr": 10}, {}])
def test_snr_goes_as_the_voxel_times_the_root_of_the_sampling_time(arm, ratio, noise, cohort):
    pair = protocols(cohort, arm, sequence=FLAIR, scanner=noise | {"field_t": 3})
    before, after = (measured_snr(cohort.scan(0), protocol) for protocol in pair)
    assert after / before == pytest.approx(ratio, rel=0.05)


def test_a_stated_snr_scales_with_the_field_and_the_coils(cohort):
    low_field = {"field_t": 0.055, "snr": 12}
    _, weaker = protocols(cohort, {"scanner": {"field_t": 0.01}}, scanner=low_field)
    assert weaker.snr == pytest.approx(12 * (10 / 55) ** 1.75)
    arrays = [{"kind": "simulated", "count": count} for count in (8, 32)]
    _, larger = protocols(cohort, {"coils": arrays[1]}, scanner={"snr": 12}, coils=arrays[0])
    assert larger.snr == pytest.approx(12 * 2**0.5)


def test_the_slices_that_are_timed_are_the_scans(cohort):
    thin, thick = protocols(cohort, {"scanner": {"voxel_mm": [6, 6, 21]}}, scanner="3T")
    assert (thin.sequence.slices, thin.sequence.slice_mm) == (8, 10.5)
    assert (thick.sequence.slices, thick.sequence.slice_mm) == (4, 21)
    assert len(set(prepare(cohort.scan(0), thick).scanner_slices)) == 4


def test_a_lesions_contrast_rises_with_the_echo_time(cohort):
    short, usual = protocols(cohort, {"sequence": {"te_ms": 100}}, sequence=FLAIR | {"te_ms": 20})
    scan, lesion = cohort.scan(0), torch.from_numpy(cohort.scan(0).tissues["lesion"] > 0.9)
    index = int(lesion.sum(dim=(1, 2)).argmax())
    white = torch.from_numpy(scan.tissues["white"][index] > 0.9)
    images = [image_of(scan, protocol.without_noise(), index) for protocol in (short, usual)]
    ratios = [image[lesion[index]].mean() / image[white].mean() for image in images]
    expected = np.exp(80 * (1 / 80 - 1 / 170))  # The two tissues' T2 are 80 and 170 ms.
    assert ratios[1] / ratios[0] == pytest.approx(expected, rel=0.08)


def test_a_real_scan_keeps_its_contrast_under_its_own_sequence(unmapped, apart):
    protocol, later = protocols(unmapped, {"sequence": {"te_ms": 130}}, sequence=FLAIR)
    scan = unmapped.scan(0)
    source = load_source(prepare(scan, protocol).slices(), protocol.matrix)
    assert apart(reference_images(source, protocol), source.magnitudes()) < 0.01
    gain = reference_images(source, later) / reference_images(source, protocol)
    is_lesion = torch.from_numpy(unmapped.segmentation(0) > 0)[:, None]
    is_white = (source.tissues[:, WHITE] > 0.9 * source.tissues.sum(dim=1))[:, None, None]
    assert gain[is_white].median() == pytest.approx(np.exp(-30 / 80), rel=0.03)
    assert np.exp(-30 / 110) < gain[is_lesion].median() < 1.02 * np.exp(-30 / 170)
    assert source.tissues[:, LESION].max() > 0


@pytest.mark.parametrize(
    ("arm", "tables"),
    [
        ({"sequence": {"kind": "tse", "tr_ms": 4000, "te_ms": 100}}, {}),
        ({"sequence": {"te_ms": 15}}, {}),
        ({"sequence": {"ti_ms": 2000}}, {}),
        ({}, {"source": {"tr_ms": 500, "te_ms": 10}}),
    ],
)
def test_a_contrast_that_real_scans_cannot_show_is_refused(arm, tables, unmapped):
    with pytest.raises(InputError, match="Scans of one contrast cannot show another"):
        protocols(unmapped, arm, sequence=FLAIR, **tables)


@pytest.mark.parametrize("warp", [False, True])
def test_augmentation_moves_the_tissues_with_their_image(warp, unmapped, apart, rng):
    protocol, _ = protocols(unmapped, {}, sequence=FLAIR)
    source = load_source(prepare(unmapped.scan(0), protocol).slices(), protocol.matrix)
    moved = Augmentation(flip=True, warp=warp)(source, rng)
    assert apart(moved.magnitudes(), source.magnitudes()) > 0.2
    assert apart(reference_images(moved, protocol), moved.magnitudes()) < 0.01


def test_air_below_the_frontal_lobes_distorts_epi_there_and_not_at_the_back(unmapped):
    epi = {"sequence": FLAIR | {"kind": "epi", "fat_saturation": True}}
    epi |= {"sampling": {"kind": "cartesian", "phase_resolution": 0.6}}
    _, protocol = protocols(unmapped, epi, scanner={"preset": "3T", "inhomogeneity_hz": 0})
    model = protocol.signal_model.model_copy(update={"air_cavities": False})
    without = protocol.model_copy(update={"signal_model": model})
    images = [image_of(unmapped.scan(0), p.without_noise(), 0) for p in (protocol, without)]
    front, back = (images[0] - images[1]).abs()[[range(20, 36), range(66, 82)], :].mean(dim=(1, 2))
    assert front > 3 * back


def test_a_masked_slab_loses_detail_across_its_slices(cohort):
    slab = {"sequence": FLAIR | {"slab": True, "echo_train": 16}, "scanner": {"snr": 1000}}
    sampling = {
        "kind": "cartesian",
        "acceleration": 4,
        "compressed_sensing": True,
        "reference_lines": 8,
    }
    full, masked = protocols(cohort, {"sampling": sampling}, **slab)
    assert masked.timing().scan_time_s < 0.3 * full.timing().scan_time_s
    images = [image_of(cohort.scan(0), protocol, 4) for protocol in (full, masked)]
    assert 0.05 < (images[0] - images[1]).norm() / images[0].norm() < 0.35
