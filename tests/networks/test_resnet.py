import pytest
import torch
from safetensors.torch import load_file, save_file

from scantrial import InputError, Study, dry_run
from scantrial.networks import LAYOUTS
from scantrial.networks.pretrained import find_weights, load_weights


@pytest.mark.parametrize(
    ("name", "published"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)]
)
def test_parameter_counts_are_the_published_ones(name, published):
    network = LAYOUTS[name].build(3)
    classifier = (network.features // 2 + 1) * 1000
    assert sum(parameter.numel() for parameter in network.parameters()) + classifier == published


@pytest.mark.parametrize("name", LAYOUTS)
def test_folding_batch_norm_changes_no_output(name):
    torch.manual_seed(0)
    network, images = LAYOUTS[name].build(1), 3 * torch.randn(4, 1, 40, 33) + 1
    network(images)  # gives the batch norms running statistics
    torch.testing.assert_close(
        network.fuse_batch_norm()(images), network.eval()(images), atol=1e-3, rtol=1e-3
    )


def test_colour_weights_from_a_folder_give_the_response_to_grey(tmp_path):
    colour, grey = LAYOUTS["resnet18"].build(3).eval(), LAYOUTS["resnet18"].build(1).eval()
    save_file(colour.state_dict(), tmp_path / "model.safetensors")
    load_weights(grey, load_file(find_weights(tmp_path.name, None, tmp_path.parent)))
    images = torch.randn(1, 1, 32, 32)
    torch.testing.assert_close(grey(images), colour(images.expand(1, 3, 32, 32)))
    with pytest.raises(InputError, match="does not fit"):
        load_weights(LAYOUTS["resnet-small"].build(1), colour.state_dict())


def test_a_pickle_is_never_loaded(cohort, tmp_path):
    torch.save({}, tmp_path / "weights.pt")
    arm = {"sampling": "full", "reader": {"weights": str(tmp_path / "weights.pt")}}
    study = Study(targets=["lesion"], reference="full", arms={"full": arm})
    with pytest.raises(InputError, match="not a safetensors file"):
        dry_run(study, cohort, tmp_path / "run")


def test_the_hubs_imagenet_weights_fit():
    network = LAYOUTS["resnet14"].build(1)
    try:
        path = find_weights("imagenet", network.layout.imagenet)
    except InputError:
        pytest.skip("the Hugging Face hub cannot be reached")
    load_weights(network, load_file(path))
    assert network.bn1.num_batches_tracked > 1000


def test_densenet_121_has_the_published_size_and_takes_the_published_weights():
    layout = LAYOUTS["densenet121"]
    network = layout.build(3)
    classifier = 1024 * 1000 + 1000
    assert sum(p.numel() for p in network.parameters()) + classifier == 7_978_856
    try:
        path = find_weights("imagenet", layout.imagenet)
    except InputError:
        pytest.skip("needs the ImageNet weights from the model hub")
    load_weights(network, load_file(path))
    assert network.body.norm5.running_var.std() > 0
