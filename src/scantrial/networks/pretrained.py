"""ImageNet weights, from the Hugging Face hub or a local file. Only safetensors are ever read."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.base.files import expand_home
from scantrial.networks.backbone import Backbone

_FILE_NAME = "model.safetensors"


def find_weights(weights: str, imagenet: str | None, folder: Path = Path()) -> Path | None:
    """Return the checkpoint that a study's `weights` key names, downloading it if need be.

    Args:
        weights: "none", "imagenet", or the path of a safetensors file or of its folder.
        imagenet: The Hugging Face repository of the backbone's ImageNet weights, if there is one.
        folder: The folder that a relative path starts from.

    Returns:
        The file, or None for "none".
    """
    if weights == "none":
        return None
    if weights != "imagenet":
        path = folder / expand_home(weights)
        path = path / _FILE_NAME if path.is_dir() else path
        if not path.is_file():
            raise InputError(
                f"{path} does not exist. Set weights to 'imagenet', to 'none', or to the path of "
                "a safetensors file."
            )
        return path
    if imagenet is None:
        raise InputError(
            "This backbone has no ImageNet weights. Set weights = 'none' to train it from scratch."
        )
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(imagenet, _FILE_NAME)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(imagenet, _FILE_NAME))
    except Exception as error:  # the client's exception types differ from version to version
        raise InputError(
            f"The ImageNet weights could not be downloaded ({type(error).__name__}). Copy "
            f"{_FILE_NAME} from huggingface.co/{imagenet} and set weights to its folder, or set "
            "weights = 'none' to train from scratch."
        ) from error


def load_weights(network: Backbone, checkpoint: Mapping[str, Tensor]) -> None:
    """Initialise a backbone from a checkpoint for RGB images.

    Args:
        network: The backbone, which may take any number of input channels.
        checkpoint: Its parameters, named as in the published ImageNet checkpoint.
    """
    state = {}
    for name, current in network.state_dict().items():
        published_name = network.published_name(name)
        tensor = checkpoint.get(published_name)
        if tensor is None and name.endswith("num_batches_tracked"):
            tensor = current  # not every checkpoint has batch norm's counters
        if tensor is not None and name == "conv1.weight":
            # Summing red, green and blue gives the response to a grey image.
            in_channels = network.conv1.in_channels
            tensor = tensor.sum(dim=1, keepdim=True).repeat(1, in_channels, 1, 1) / in_channels
        if tensor is None or tensor.shape != current.shape:
            raise InputError(
                f"it does not fit this backbone: it has no parameter '{published_name}' of "
                f"shape {tuple(current.shape)}. Choose the backbone that the weights were made for."
            )
        state[name] = tensor
    network.load_state_dict(state)
