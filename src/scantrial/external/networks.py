"""Running a PyTorch module or an ONNX file on a whole volume."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import nn

from scantrial.base.errors import InputError
from scantrial.base.extras import import_extra
from scantrial.external.volume import Volume, Voxels

_ONNX_TYPES = {"tensor(float16)": np.float16, "tensor(double)": np.float64}


def run_module(module: nn.Module, voxels: Voxels) -> Voxels:
    """Return a module's output for (contrasts, x, y, z), on whichever device it lies."""
    weight = next(module.parameters(), torch.empty(0))
    with torch.no_grad():
        return module.eval()(torch.from_numpy(voxels)[None].to(weight))[0].float().cpu().numpy()


class OnnxNetwork:
    """An ONNX file whose input is (batch, contrasts, x, y, z), or a slice (batch, contrasts, x, y).

    Along an axis of fixed length, the image is padded or read in overlapping windows.
    """

    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # Its errors are raised, and need not be printed too.
        # The other providers that may be installed include one that calls a remote service.
        providers = {"CUDAExecutionProvider", "CPUExecutionProvider"}
        self._session = runtime.InferenceSession(
            path, options, [name for name in runtime.get_available_providers() if name in providers]
        )
        self._input, *other_inputs = self._session.get_inputs()
        if other_inputs or len(self._input.shape) not in (4, 5):
            raise InputError(
                "it must have one input, (batch, contrasts, x, y) or (batch, contrasts, x, y, z). "
                "Export it again, or call it from a function."
            )
        self._window = [size if isinstance(size, int) else None for size in self._input.shape[2:]]

    def __call__(self, volume: Volume) -> Voxels:
        if len(self._window) == 3:
            return _run_in_windows(self._run, volume.voxels, self._window)
        slice_axis = 1 + volume.grid.scan_axes[2]
        slices = np.moveaxis(volume.voxels, slice_axis, 0)
        outputs = [_run_in_windows(self._run, image, self._window) for image in slices]
        return np.stack(outputs, slice_axis)

    def _run(self, image: Voxels) -> Voxels:
        batch = np.ascontiguousarray(image[None], _ONNX_TYPES.get(self._input.type, np.float32))
        output = np.asarray(self._session.run(None, {self._input.name: batch})[0][0], np.float32)
        return as_channels(output, image.shape[1:])


def as_channels(output: object, shape: tuple[int, ...]) -> Voxels:
    """Return an output as (channels, *shape), or refuse it if it is not on its input's grid."""
    array = np.asarray(output.detach().cpu() if isinstance(output, torch.Tensor) else output)
    if array.shape[-len(shape) :] != shape or array.ndim > len(shape) + 1:
        actual = f"the shape {array.shape}" if array.ndim else f"a {type(output).__name__}"
        raise InputError(
            f"it gave {actual} for an image of {shape} voxels. It must give a value for each "
            "voxel, with any channels first."
        )
    return (np.abs(array) if np.iscomplexobj(array) else array).astype("f4").reshape(-1, *shape)


def pad_to(image: Voxels, shape: Sequence[int]) -> Voxels:
    """Extend (channels, ...) at the far end of each axis with its darkest value, which is air's."""
    extra = [(0, max(new - old, 0)) for new, old in zip(shape, image.shape[1:], strict=True)]
    return np.pad(image, [(0, 0), *extra], constant_values=image.min())


def crop_to(image: Voxels, shape: Sequence[int]) -> Voxels:
    """Undo `pad_to`."""
    return image[:, *map(slice, shape)]


def _run_in_windows(
    run: Callable[[Voxels], Voxels], image: Voxels, window: Sequence[int | None]
) -> Voxels:
    """Average the outputs of windows that overlap by half. A size of None takes the whole axis."""
    sizes = [size or length for size, length in zip(window, image.shape[1:], strict=True)]
    padded = pad_to(image, sizes)
    starts = [
        [*range(0, length - size, max(size // 2, 1)), length - size]
        for size, length in zip(sizes, padded.shape[1:], strict=True)
    ]
    total, counts = None, np.zeros(padded.shape[1:], np.float32)
    for corner in product(*starts):
        box = [slice(start, start + size) for start, size in zip(corner, sizes, strict=True)]
        output = run(padded[:, *box])
        if total is None:
            total = np.zeros((len(output), *counts.shape), np.float32)
        total[:, *box] += output
        counts[*box] += 1
    assert total is not None
    return crop_to(total / counts, image.shape[1:])
