import json
import pickle
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, save_model
from scipy import special

import scantrial
from scantrial.base.settings import validate_settings
from scantrial.external.functions import register_function
from scantrial.external.outputs import probability_of
from scantrial.external.program import enable, find_program
from scantrial.external.settings import ExternalOptions
from scantrial.simulation.volumes import to_volumes

# Sagittal, oblique, and stored in another order than the one in which scans are held.
AFFINE = np.array([[0, 0.1, -4, 30], [1.5, 0, 0, -20], [0, -2, -0.2, 10], [0, 0, 0, 1.0]])
AFFINE = AFFINE[:, [2, 0, 1, 3]]


@pytest.fixture
def voxels(rng):
    return rng.uniform(100, 200, (5, 20, 14)).astype(np.float32)


@pytest.fixture
def volume(nifti, voxels):
    scan = scantrial.read_scan(nifti("scan.nii.gz", voxels, AFFINE))
    return to_volumes(scan.image(), scan)[0]


@pytest.fixture
def program(tmp_path):
    def open_program(**keys):
        settings = validate_settings(ExternalOptions, {"kind": "external", **keys}, "reader")
        return find_program(enable(settings, tmp_path))

    return open_program


def read(program, volume, activation=None):
    return next(program.read([volume], activation))


def test_a_volume_has_its_files_voxels_and_affine(volume, voxels, tmp_path):
    written = nibabel.load(volume.write(tmp_path, "case")[0])
    np.testing.assert_allclose(written.get_fdata(), voxels, rtol=1e-4)
    np.testing.assert_allclose(written.affine, AFFINE, atol=1e-4)
    scan = scantrial.read_scan(tmp_path / "scan.nii.gz")
    np.testing.assert_array_equal(volume.in_scan_order(), scan.image()[:, :, 0])


def test_a_command_reads_all_volumes_at_once_and_may_reorient_them(program, volume, tmp_path):
    (tmp_path / "read.py").write_text(
        "import sys, pathlib, nibabel\n"
        "open('calls', 'a').write(sys.argv[3])\n"
        "for path in pathlib.Path(sys.argv[1]).iterdir():\n"
        "    image = nibabel.as_closest_canonical(nibabel.load(path))\n"
        "    result = nibabel.Nifti1Image(image.get_fdata() / 200, image.affine)\n"
        "    result.to_filename(sys.argv[2][2:] + '/' + path.name.replace('_0000', ''))\n"
    )
    text = "$(touch a); {x} *"
    command = program(command=[sys.executable, "read.py", "{input}", "o={output}", text])
    outputs = list(command.read([volume] * 3, None))
    np.testing.assert_allclose(outputs, [volume.voxels / 200] * 3, rtol=1e-5)
    assert (tmp_path / "calls").read_text() == text and not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program", "{input}", "{output}"], "could not be started"),
        (["sh", "-c", "echo out of memory; exit 3", "{input}{output}"], "3.*out of memory"),
        (["true", "{input}", "{output}"], "wrote no scan00000_0000.nii.gz.*but nothing"),
        (["sh", "-c", "echo x > $1/scan00000.nii", "{input}", "{output}"], "cannot be read"),
        ("segment {input} {output}", "each word apart"),
        (["segment", "{input}"], "put {output}"),
    ],
)
def test_a_broken_command_is_explained(program, volume, command, message):
    with pytest.raises(scantrial.InputError, match=message) as error:
        read(program(command=command), volume)
    assert "scantrial-" not in str(error.value)


def test_a_function_is_imported_from_beside_the_study_and_anew_once_edited(
    program, volume, tmp_path
):
    for cut in (150, 170):
        (tmp_path / "mine.py").write_text(f"def read(voxels, affine): return voxels[0] > {cut}")
        function = program(function="mine.py:read")
        np.testing.assert_array_equal(read(function, volume), volume.voxels > cut)
    np.testing.assert_array_equal(
        read(pickle.loads(pickle.dumps(function)), volume), volume.voxels > cut
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda voxels, affine: voxels[0, 1:], r"shape \(4, 20, 14\)"),
        (lambda voxels, affine: None, "a NoneType"),
        (lambda voxels, affine: voxels * np.nan, "NaN"),
        (lambda voxels, affine: 1 / 0, "mine: it failed with ZeroDivisionError"),
    ],
)
def test_a_broken_function_is_explained(program, volume, function, message):
    register_function("mine", function)
    with pytest.raises(scantrial.InputError, match=message):
        read(program(function="mine"), volume)


def test_a_module_is_normalised_for_and_left_untrained(program, volume):
    module = torch.nn.Sequential(torch.nn.BatchNorm3d(1), torch.nn.Dropout(0.5))
    register_function("module", module)
    module_program = program(function="module", normalise="z-score", pad_to=8)
    z_scores = (volume.voxels - volume.voxels.mean()) / volume.voxels.std()
    np.testing.assert_allclose(read(module_program, volume), special.expit(z_scores), atol=1e-4)
    np.testing.assert_allclose(next(module_program.restore([volume])), volume.voxels, rtol=1e-4)
    assert module[0].num_batches_tracked == 0


@pytest.mark.parametrize("sizes", [["x", "y", "z"], [8, 8, 8], [16, 16]])
def test_an_onnx_network_reads_the_whole_volume_whatever_its_input(
    program, volume, tmp_path, sizes
):
    image, logits = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, *sizes]) for name in "ab"
    )
    level = helper.make_tensor("level", TensorProto.FLOAT, [], [150])
    node = helper.make_node("Sub", ["a", "level"], ["b"])
    graph = helper.make_graph([node], "threshold", [image], [logits], [level])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    save_model(model, tmp_path / "net.onnx")
    probabilities = read(program(onnx="net.onnx"), volume)
    np.testing.assert_allclose(probabilities, special.expit(volume.voxels - 150), atol=1e-4)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.filterwarnings("ignore:::monai", "ignore:::torch")
def test_a_bundle_is_preprocessed_as_it_says_and_its_map_is_put_back(program, volume, tmp_path):
    steps = [
        {"_target_": "LoadImaged", "ensure_channel_first": True},
        {"_target_": "Orientationd", "axcodes": "LPS"},
        {"_target_": "SpatialCropd", "roi_start": [0, 2, 0], "roi_end": [99, 99, 99]},
        {"_target_": "ScaleIntensityRanged", "a_min": 150, "a_max": 160},
    ]
    network = {"in_channels": 1, "out_channels": 2, "kernel_size": 1, "bias": False}
    config = {
        "network_def": {"_target_": "torch.nn.Conv3d", **network},
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [s | {"keys": "image"} for s in steps],
        },
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [8, 8, 8]},
        "postprocessing": {"_target_": "AsDiscreted", "keys": "pred", "argmax": True},
    }
    for folder in ("configs", "models"):
        (tmp_path / folder).mkdir()
    (tmp_path / "configs/inference.json").write_text(json.dumps(config))
    weights = {"weight": torch.tensor([0.0, 1]).view(2, 1, 1, 1, 1)}
    torch.save({"model": weights}, tmp_path / "models/model.pt")
    expected = special.expit((volume.voxels[0] - 150) / 10)
    expected[:, -2:] = 0  # The front of the head is cropped away.
    lesion = probability_of(read(program(bundle="."), volume))
    np.testing.assert_allclose(lesion, expected, atol=1e-4)
    restored = next(program(bundle=".").restore([volume]))[0]
    np.testing.assert_allclose(restored[:, :-2], 150, atol=0.01)

    torch.save(weights | {"extra": Payload(tmp_path / "ran")}, tmp_path / "models/model.pt")
    with pytest.raises(scantrial.InputError, match="could run code"):
        read(program(bundle="."), volume)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("output", "labels", "expected"),
    [
        ([[0, 255]], (), [0, 1]),
        ([[1, 2, 4]], (2, 4), [0, 1, 1]),
        ([[0.25, 1.001]], (), [0.25, 1]),
        ([[0.5, 1], [0.2, 0], [0.3, 0]], (), [0.5, 0]),  # a softmax
        ([[0.5, 1], [0.2, 0], [0.3, 0]], (2,), [0.3, 0]),
        ([[0.9, 0], [0.8, 0.1]], (), [0.9, 0.1]),  # a sigmoid for each of two nested regions
    ],
)
def test_masks_labels_and_channels_give_the_lesions_probability(output, labels, expected):
    np.testing.assert_allclose(probability_of(np.float32(output), labels), expected, atol=1e-6)


def test_logits_are_not_taken_for_probabilities():
    with pytest.raises(scantrial.InputError, match="activation"):
        probability_of(np.float32([[-3.5, 2]]))
