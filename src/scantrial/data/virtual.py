"""Virtual patients: generated brains with FLAIR-like contrast, for demos and tests."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike
from scantrial.data.cohort import Cohort
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels, file_identity
from scantrial.data.formats import naming_file_in_errors, nifti
from scantrial.data.scan import Scan
from scantrial.data.targets import LESION, Segmentation

Volume = NDArray[np.floating[Any]]  # (slices, rows, columns)
FOV_MM = 224.0
STACK_MM = 84.0
_SIGNAL = {"scalp": 1.3, "csf": 0.12, "grey": 1.0, "white": 0.78}


class LesionShape(NamedTuple):
    """One connected lesion's binary mask (slices, rows, columns), with a margin of one voxel."""

    mask: NDArray[np.float32]
    spacing_mm: tuple[float, ...]


def virtual_patient(
    rng: np.random.Generator,
    *,
    lesions: int = 2,
    matrix: int = 96,
    slices: int = 12,
    diameter_mm: tuple[float, float] = (6, 40),
    contrast: tuple[float, float] = (0.4, 1.1),
    shapes: Sequence[LesionShape] = (),
) -> tuple[Scan, Segmentation]:
    """Generate one brain with its tissue maps, and the segmentation of its lesions.

    Head size, pose, folding, ventricles, tissue signal, coil shading and noise all vary between
    patients.

    Args:
        matrix: the number of rows and of columns, over a field of view of 224 mm.
        slices: the number of slices, over 84 mm.
        diameter_mm: the range in which a lesion's diameter is log-uniform.
        contrast: the range of the fraction by which a lesion is brighter than white matter.
        shapes: real lesions to choose from, in place of generated ones.

    Example:
        >>> scan, segmentation = virtual_patient(np.random.default_rng(0), matrix=32, slices=4)
        >>> segmentation.shape
        (4, 1, 32, 32)
    """
    head = _Head(rng, matrix, slices)
    tissues = head.draw_tissues()
    signal = {name: value * rng.uniform(0.93, 1.07) for name, value in _SIGNAL.items()}
    image = np.sum([signal[name] * fraction for name, fraction in tissues.items()], axis=0)
    brain = tissues["grey"] + tissues["white"]
    healthy = np.ones_like(brain)
    for _ in range(lesions):
        if shapes:
            shape = shapes[int(rng.integers(len(shapes)))]
            fraction = head.place_lesion(tissues["white"], shape)
        else:
            lesion_diameter_mm = np.exp(rng.uniform(*np.log(diameter_mm)))
            fraction = head.draw_lesion(tissues["white"], lesion_diameter_mm)
        brightness = signal["white"] * (1 + rng.uniform(*contrast))
        image += fraction * brain * (brightness - image)
        healthy *= 1 - fraction
    tissues |= {name: tissues[name] * healthy for name in ("grey", "white")}
    tissues["lesion"] = brain * (1 - healthy)

    image *= np.exp(0.07 * head.draw_field(60))  # coil shading
    noise = rng.standard_normal((2, *image.shape)) * signal["white"] / rng.uniform(20, 40)
    image = rng.uniform(200, 900) * np.hypot(image + noise[0], noise[1])  # Rician noise
    pixel_mm = FOV_MM / matrix
    affine = np.diag([0, 0, STACK_MM / slices, 1])
    affine[0, 1] = affine[1, 0] = -pixel_mm  # rows run back, and columns to the patient's left
    affine[:2, 3] = FOV_MM / 2
    maps = {name: fraction.astype(np.float16) for name, fraction in tissues.items()}
    scan = replace(Scan.from_image(image, affine), format="virtual", tissues=maps)
    return scan, (maps["lesion"] > 0.5).astype(np.int16)[:, None]


def virtual_cohort(
    out: PathLike,
    *,
    patients: int = 60,
    healthy_share: float = 0.25,
    matrix: int = 96,
    slices: int = 12,
    diameter_mm: tuple[float, float] = (6, 40),
    contrast: tuple[float, float] = (0.4, 1.1),
    shapes: PathLike | None = None,
    seed: int = 0,
    force: bool = False,
    progress: bool = False,
) -> Cohort:
    """Generate a cohort of brains, with the slice target `lesion` and patient target `disease`.

    Args:
        out: the cohort's folder.
        healthy_share: the fraction of patients with no lesion. The others have one to four.
        matrix: the number of rows and of columns, over a field of view of 224 mm.
        slices: the number of slices, over 84 mm.
        diameter_mm: the smallest and largest diameter of a lesion.
        contrast: the range of the fraction by which a lesion is brighter than white matter.
        shapes: a folder of real binary NIfTI masks, whose lesions of that diameter are used.
        force: allow scans to be replaced, or a folder that holds other files.
        progress: show a progress bar.

    Example:
        >>> cohort = scantrial.virtual_cohort("cohorts/virtual", patients=20)  # doctest: +SKIP
    """
    if not 0 < diameter_mm[0] <= diameter_mm[1]:
        raise InputError("Give the smallest lesion diameter, then the largest, both above 0.")
    real_shapes = [] if shapes is None else read_lesion_shapes(Path(shapes), diameter_mm)
    shape_files = [] if shapes is None else [file_identity(*_list_nifti_files(Path(shapes)))]
    entries = []
    for index in range(patients):
        # Healthy patients are spread evenly, so that any first part of the cohort has its fraction.
        is_healthy = int((index + 1) * healthy_share) > int(index * healthy_share)
        rng = np.random.default_rng([seed, index])
        generate = partial(
            virtual_patient,
            lesions=0 if is_healthy else int(rng.integers(1, 5)),
            matrix=matrix,
            slices=slices,
            diameter_mm=diameter_mm,
            contrast=contrast,
        )
        name = f"virtual-{index:04d}"
        identity = ["virtual", seed, index, generate.keywords, *shape_files]
        entries.append(
            Entry(
                patient=name,
                source=name,
                identity=identity,
                load=partial(generate, rng, shapes=real_shapes),
                values={"disease": 0.0 if is_healthy else 1.0},
                slice_labels={LESION: SliceLabels()},
            )
        )
    return build_cohort(Listing(entries), Path(out), force=force, progress=progress)


def _list_nifti_files(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.rglob("*") if path.name.lower().endswith((".nii", ".nii.gz"))
    )


def read_lesion_shapes(folder: Path, diameter_mm: tuple[float, float]) -> list[LesionShape]:
    """Read a folder's binary masks, and return the lesions as large as spheres of this size."""
    shapes = []
    for path in _list_nifti_files(folder):
        with naming_file_in_errors(path):
            volume, affine, _ = nifti.read_volume(path)
        volume = volume[..., 0].transpose(2, 0, 1)
        if ((volume != 0) & (volume != volume.max())).any():
            continue  # an image beside the masks
        spacing_mm = tuple(np.linalg.norm(affine[:3, [2, 0, 1]], axis=0).tolist())
        components, _ = ndimage.label(volume > 0, np.ones((3, 3, 3)))
        for number, box in enumerate(ndimage.find_objects(components), start=1):
            mask = components[box] == number
            diameter = (6 / np.pi * mask.sum() * np.prod(spacing_mm)) ** (1 / 3)
            if diameter_mm[0] <= diameter <= diameter_mm[1]:
                shapes.append(LesionShape(np.pad(mask, 1).astype(np.float32), spacing_mm))
    if not shapes:
        raise InputError(
            f"{folder} has no binary NIfTI mask with a lesion of {diameter_mm[0]:g} to "
            f"{diameter_mm[1]:g} mm. Give another folder, or widen the range."
        )
    return shapes


class _Head:
    """A randomly posed head's coordinates in mm: x to the left, y to the back and z up."""

    def __init__(self, rng: np.random.Generator, matrix: int, slices: int) -> None:
        self.rng = rng
        self.spacing_mm = np.array([STACK_MM / slices, FOV_MM / matrix, FOV_MM / matrix])
        self.shape = (slices, matrix, matrix)
        z, y, x = (
            (index - (length - 1) / 2) * step + rng.uniform(-5, 5)
            for index, length, step in zip(
                np.indices(self.shape), self.shape, self.spacing_mm, strict=True
            )
        )
        rotation_rad = rng.normal(0, 0.09)
        self.x = (x * np.cos(rotation_rad) - y * np.sin(rotation_rad)).astype(np.float32)
        self.y = (x * np.sin(rotation_rad) + y * np.cos(rotation_rad)).astype(np.float32)
        self.z = (z + 12).astype(np.float32)

    def draw_field(self, scale_mm: float) -> Volume:
        """Draw a smooth random field of unit variance."""
        spectrum = np.fft.fftn(self.rng.standard_normal(self.shape))
        sigma = np.minimum(scale_mm / self.spacing_mm, np.array(self.shape) / 4)
        smooth = np.fft.ifftn(ndimage.fourier_gaussian(spectrum, sigma)).real
        return ((smooth - smooth.mean()) / smooth.std()).astype(np.float32)

    def partial_volume(self, depth_mm: Volume) -> Volume:
        """Return the fraction of each voxel inside a surface, from its centre's depth below it."""
        return special.expit(4 * depth_mm / float(self.spacing_mm[1]))

    def ellipsoid_depth(
        self, x: Volume, y: Volume, z: Volume, radii_mm: NDArray[np.float64]
    ) -> Volume:
        """Return the approximate depth in mm below an ellipsoid's surface."""
        radius = np.sqrt((x / radii_mm[0]) ** 2 + (y / radii_mm[1]) ** 2 + (z / radii_mm[2]) ** 2)
        return ((1 - radius) * radii_mm.min()).astype(np.float32)

    def draw_tissues(self) -> dict[str, Volume]:
        """Draw the fraction of each voxel that each healthy tissue fills."""
        rng, x, y, z = self.rng, self.x, self.y, self.z
        age = rng.uniform(0, 1)  # widens sulci and ventricles
        radii = rng.normal([67, 84, 70], 3.5)
        depth = self.ellipsoid_depth(x * (1 - y / 900), y, z, radii) + 0.8 * self.draw_field(20)
        # Sulci lie where a random field crosses zero, and fade with depth.
        from_sulcus = 7 * np.abs(self.draw_field(5.5)) + np.maximum(depth - 14, 0) * 0.7
        midline = np.abs(x) + 0.5 * np.maximum(34 - np.hypot(y, 1.6 * np.maximum(z, 0)), 0)
        from_surface = np.minimum(np.minimum(from_sulcus, midline) - 0.2 - 0.9 * age, depth)
        side = np.abs(x)
        horns = np.array([5, 30, 11]) * (0.8 + 0.6 * age)
        ventricles = self.ellipsoid_depth(side - 7 - (y / 11) ** 2, y, z - 8, horns)
        nuclei = self.ellipsoid_depth(side - 20, y + 2, z + 10, rng.normal([11, 20, 13], 1))
        brain = self.partial_volume(from_surface) * self.partial_volume(-ventricles)
        white = (
            brain
            * self.partial_volume(from_surface - 2.8)
            * (1 - 0.8 * self.partial_volume(nuclei))
        )
        return {
            "scalp": self.partial_volume(depth + rng.uniform(11, 14))
            * self.partial_volume(-depth - 7.5),
            "csf": np.maximum(self.partial_volume(depth + 2) - brain, 0),
            "grey": brain - white,
            "white": white,
        }

    def _centre_in_white_matter(self, white: Volume) -> tuple[Volume, Volume, Volume]:
        """Return the coordinates x, y and z in mm from a random voxel of white matter."""
        weights = white.ravel().astype(float) ** 4
        centre = self.rng.choice(white.size, p=weights / weights.sum())
        x, y, z = (axis - axis.ravel()[centre] for axis in (self.x, self.y, self.z))
        return x, y, z

    def place_lesion(self, white: Volume, shape: LesionShape) -> Volume:
        """Return the fraction of each voxel that a real lesion fills, placed in white matter."""
        x, y, z = self._centre_in_white_matter(white)
        centres = ndimage.center_of_mass(shape.mask)
        indices = [
            position_mm / spacing_mm + centre
            for position_mm, spacing_mm, centre in zip(
                (z, y, x), shape.spacing_mm, centres, strict=True
            )
        ]
        return ndimage.map_coordinates(shape.mask, indices, order=1)

    def draw_lesion(self, white: Volume, diameter_mm: float) -> Volume:
        """Draw the fraction of each voxel that an irregular blob in white matter fills."""
        x, y, z = self._centre_in_white_matter(white)
        radii = diameter_mm / 2 * self.rng.uniform(0.8, 1.25, 3)
        roughness = 0.05 * diameter_mm * self.draw_field(diameter_mm / 6)
        return self.partial_volume(self.ellipsoid_depth(x, y, z, radii) + roughness)
