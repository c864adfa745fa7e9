import pytest
import torch
from safetensors.torch import save_file

from scantrial import InputError
from scantrial.networks.pretrained import find_weights, load_weights
from scantrial.networks.resnet import LAYOUTS, ResNet


@pytest.mark.parametrize(
    ("name", "published"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)]
)
def test_parameter_counts_are_the_published_ones(name, published):
    network = ResNet(LAYOUTS[name], 3)
    classifier = (network.features // 2 + 1) * 1000
    assert sum(parameter.numel() for parameter in network.parameters()) + classifier == published


@pytest.mark.parametrize("name", LAYOUTS)
def test_folding_batch_norm_changes_no_output(name):
    torch.manual_seed(0)
    network, images = ResNet(LAYOUTS[name], 1), 3 * torch.randn(4, 1, 40, 33) + 1
    network(images)  # gives the norms statistics of their own
    torch.testing.assert_close(
        network.folded()(images), network.eval()(images), atol=1e-3, rtol=1e-3
    )


def test_colour_weights_from_a_folder_give_the_response_to_grey(tmp_path):
    colour, grey = ResNet(LAYOUTS["resnet18"], 3).eval(), ResNet(LAYOUTS["resnet18"], 1).eval()
    save_file(colour.state_dict(), tmp_path / "model.safetensors")
    load_weights(grey, find_weights(tmp_path.name, grey.layout, tmp_path.parent))
    images = torch.randn(1, 1, 32, 32)
    torch.testing.assert_close(grey(images), colour(images.expand(1, 3, 32, 32)))
    with pytest.raises(InputError, match="does not fit"):
        load_weights(ResNet(LAYOUTS["resnet-small"], 1), tmp_path / "model.safetensors")


def test_a_pickle_is_never_loaded(tmp_path):
    torch.save({}, tmp_path / "weights.pt")
    with pytest.raises(InputError, match="not a safetensors file"):
        load_weights(ResNet(LAYOUTS["resnet-small"], 1), tmp_path / "weights.pt")


def test_the_hubs_imagenet_weights_fit():
    network = ResNet(LAYOUTS["resnet14"], 1)
    try:
        path = find_weights("imagenet", network.layout)
    except InputError:
        pytest.skip("the Hugging Face hub cannot be reached")
    load_weights(network, path)
    assert network.bn1.num_batches_tracked > 1000
