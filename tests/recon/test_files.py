"""`recon` on files, beside BART and the known truth."""

import numpy as np
import pytest

import scantrial
from scantrial import InputError
from scantrial.data.virtual_hearts import virtual_hearts


def correlation(first, second):
    return np.corrcoef(np.abs(first).ravel(), np.abs(second).ravel())[0, 1]


@pytest.fixture
def write_cfl(tmp_path):
    def write(name, array):
        (tmp_path / f"{name}.hdr").write_text(f"# Dimensions\n{' '.join(map(str, array.shape))}\n")
        array.astype("c8").T.tofile(tmp_path / f"{name}.cfl")

    return write


@pytest.mark.parametrize("method", ["cg-sense", "qpls", "l1-wavelet"])
def test_an_accelerated_ismrmrd_scan_is_unfolded_by_its_reference_lines(method, tool, tmp_path):
    import h5py

    tool("ismrmrd_generate_cartesian_shepp_logan -m 96 -c 8 -n 0.002 -o full.h5")
    tool("ismrmrd_generate_cartesian_shepp_logan -m 96 -c 8 -n 0.002 -a 2 -w 24 -o short.h5")
    with h5py.File(
        tmp_path / "short.h5", "r+"
    ) as file:  # its second repetition has the other lines
        records = file["dataset/data"][:]
        del file["dataset/data"]
        file["dataset/data"] = records[records["head"]["idx"]["repetition"] == 0]
    truth = scantrial.reconstruct(tmp_path / "full.h5")
    assert correlation(scantrial.reconstruct(tmp_path / "short.h5", method="rss"), truth) < 0.8
    assert correlation(scantrial.reconstruct(tmp_path / "short.h5", method=method), truth) > 0.99


def test_the_real_undersampled_brain_agrees_with_bart(shared, tool, write_cfl, read_cfl):
    path = shared / "raw_kspace" / "brain_8coil_poisson.npy"
    write_cfl("k", np.load(path).transpose(1, 2, 0)[:, :, None])
    tool("bart ecalib -m1 k maps")
    tool("bart pics -S -R W:3:0:0.005 -i 100 k maps image")
    assert correlation(scantrial.reconstruct(path, method="l1-wavelet"), read_cfl("image")) > 0.99


def test_the_ismrmrd_spiral_agrees_with_bart(shared, tool, write_cfl, read_cfl):
    scan = scantrial.read_scan(shared / "raw_kspace" / "simulated_jemris_spiral.h5")
    write_cfl("t", np.pad(scan.trajectory[0, 0, 0], ((0, 0), (0, 0), (0, 1))).transpose(2, 0, 1))
    write_cfl("k", scan.kspace[0, 0, 0])
    write_cfl("maps", np.ones(scan.matrix))
    tool("bart pics -l2 -r 0.01 -i 30 -t t k maps image")
    assert correlation(scantrial.reconstruct(scan, method="cg-sense"), read_cfl("image")) > 0.99


def test_several_coils_with_no_centre_are_refused(coil_images):
    kspace = np.fft.fftshift(np.fft.fft2(coil_images(32, 32)), (2, 3))
    kspace[..., 1::2] = 0
    with pytest.raises(InputError, match="too few samples at the centre"):
        scantrial.reconstruct(scantrial.Scan.from_kspace(kspace[:, None, None]), method="qpls")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "cg-sens"}, "Did you mean 'cg-sense'"),
        ({"method": "modl"}, "needs training"),
        ({"iterations": 5}, "Only cg-sense"),
        ({"method": "qpls", "regularisation": -1}, "regularisation: should be"),
    ],
)
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(InputError, match=message):
        scantrial.reconstruct("any.npy", **options)


def test_a_cine_model_interpolates_a_full_scan_and_a_short_one_alike(tmp_path):
    hearts = virtual_hearts(tmp_path / "hearts", patients=6, matrix=32, slices=1, frames=4)
    arms = {
        "full": {"sampling": "full"},
        "short": {
            "sampling": {"kind": "gaussian", "acceleration": 2},
            "reconstruction": "interpolation",
        },
    }
    study = scantrial.Study(targets=["image"], reference="full", test_share=0.5, arms=arms)
    model = scantrial.Model.load(
        scantrial.run(study, hearts, tmp_path / "run").folder / "models/short"
    )
    scan = hearts.scan(0)
    kspace = np.array(scan.kspace)
    for frame, mask in enumerate(model.card.protocol.masks):
        kspace[:, :, frame] *= np.isin(np.arange(32) - 16, mask)
    short = scantrial.Scan.from_kspace(kspace)
    for source in (scan, short):
        image = scantrial.reconstruct(source, method=model)
        assert image.shape == scan.image().shape
        assert correlation(image, scan.image()) > max(
            0.95, correlation(short.image(), scan.image())
        )
