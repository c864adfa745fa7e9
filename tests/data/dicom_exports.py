"""DICOM series and masks of a head with a ball in it, written without scantrial's own code."""

from dataclasses import dataclass

import highdicom
import numpy as np
import SimpleITK
from pydicom import Dataset, FileMetaDataset
from pydicom.sr.codedict import codes
from pydicom.uid import (
    ExplicitVRLittleEndian,
    MRImageStorage,
    RTStructureSetStorage,
    generate_uid,
)
from scipy.spatial.transform import Rotation

BALL_MM = 22  # its radius


@dataclass
class Stack:
    """A stack of slices about the origin. `steps` are LPS mm along slices, rows and columns."""

    shape: tuple[int, int, int]
    steps: np.ndarray

    @classmethod
    def of(cls, shape=(6, 24, 20), voxel_mm=(10, 7, 7), degrees=(0, 0, 0), reverse=False):
        rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
        steps = rotation.T[::-1] * np.c_[list(voxel_mm)]
        steps[0] *= -1 if reverse else 1
        return cls(shape, steps)

    @property
    def points(self):
        """(slices, rows, columns, 3) each voxel's position."""
        indices = np.moveaxis(np.indices(self.shape), 0, -1)
        return (indices - (np.array(self.shape) - 1) / 2) @ self.steps

    def ball(self, centre):
        return np.linalg.norm(self.points - centre, axis=-1) < BALL_MM

    def head(self, centre, rng, brightness=900):
        inside = np.linalg.norm(self.points / [60, 75, 90], axis=-1) < 1
        return rng.uniform(0, 30, self.shape) + 300 * inside + brightness * self.ball(centre)


def ball_in(scan, centre):
    """Return (slices, rows, columns) where the ball lies on a scan, by the scan's affine."""
    slices, rows, columns = np.indices((scan.slices, *scan.image_shape))
    ras = np.stack([rows, columns, slices, np.ones_like(rows)], -1) @ scan.affine[:3].T
    return np.linalg.norm(ras * [-1, -1, 1] - centre, axis=-1) < BALL_MM


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def examination(patient="MRN-00417", **tags):
    """Return the attributes that the series of one visit share."""
    return {
        "PatientID": patient,
        "PatientName": "Abara^Chidi",
        "PatientBirthDate": "19650312",
        "PatientSex": "O",
        "StudyInstanceUID": generate_uid(),
        "FrameOfReferenceUID": generate_uid(),
        "StudyDate": "20240102",
        "StudyTime": "101500",
        "StudyID": "1",
        "AccessionNumber": "A99812",
    } | tags


def write_series(folder, stack, volume, first_number=1, private=(), **tags):
    """Write one file for each slice of (slices, rows, columns), and return the data sets.

    Args:
        private: (group, creator, offset, type, value) for each private attribute.
    """
    folder.mkdir(parents=True, exist_ok=True)
    spacing = np.linalg.norm(stack.steps, axis=1)
    _, down, across = stack.steps / spacing[:, None]
    shared = {
        "SOPClassUID": MRImageStorage,
        "Modality": "MR",
        "SeriesInstanceUID": generate_uid(),
        "SeriesNumber": 1,
        "ImageType": ["ORIGINAL", "PRIMARY", "OTHER"],
        "ImageOrientationPatient": list(np.round([*across, *down], 8)),
        "PixelSpacing": list(spacing[1:].round(6)),
        "SliceThickness": round(0.8 * spacing[0], 6),
    } | tags
    images = []
    for index, corner in enumerate(stack.points[:, 0, 0]):
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.InstanceNumber = first_number + index
        image.update(shared | {"ImagePositionPatient": list(corner.round(5))})
        for group, creator, *element in private:
            image.private_block(group, creator, create=True).add_new(*element)
        image.set_pixel_data(np.rint(volume[index]).astype(np.int16), "MONOCHROME2", 16)
        name = f"IM{image.SeriesNumber}_{first_number + index:03d}"
        image.save_as(folder / name, enforce_file_format=True)
        images.append(image)
    return images


def write_itk(path, stack, volume, crop=False):
    """Write (slices, rows, columns) through ITK, in the format that the suffix gives."""
    image = SimpleITK.GetImageFromArray(volume.astype("u1" if volume.dtype == bool else "f4"))
    spacing = np.linalg.norm(stack.steps, axis=1)
    image.SetSpacing(spacing[::-1].tolist())
    image.SetDirection((stack.steps / spacing[:, None])[::-1].T.ravel().tolist())
    image.SetOrigin(stack.points[0, 0, 0].tolist())
    if crop:
        indices = np.argwhere(volume)[:, ::-1]
        image = image[tuple(map(slice, indices.min(0).tolist(), (indices.max(0) + 1).tolist()))]
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(image, str(path), useCompression=path.suffix != ".hdr")
    return path


def write_seg(path, images, segments, kind="BINARY"):
    """Write a DICOM SEG through highdicom. A segment named "brain" is marked as anatomy."""
    descriptions = [
        highdicom.seg.SegmentDescription(
            number,
            name,
            codes.SCT.AnatomicalStructure if name == "brain" else codes.SCT.Tissue,
            codes.SCT.Tissue,
            "MANUAL",
        )
        for number, name in enumerate(segments, 1)
    ]
    pixels = np.stack(list(segments.values()), -1)
    segmentation = highdicom.seg.Segmentation(
        images,
        np.where(pixels, 0.8, 0.2) if kind == "FRACTIONAL" else pixels.astype("u1"),
        kind,
        descriptions,
        *(generate_uid(), 90, generate_uid(), 1, "maker", "model", "1", "1"),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    segmentation.save_as(path)
    return path


def circles(stack, centre, radius_mm=BALL_MM):
    """Return the contours (points, 3) in which a stack's planes cut a ball."""
    normal, down, across = stack.steps / np.linalg.norm(stack.steps, axis=1)[:, None]
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)[:, None]
    ring = np.cos(angles) * down + np.sin(angles) * across
    heights = (stack.points[:, 0, 0] - centre) @ normal
    return [
        centre + height * normal + np.sqrt(radius_mm**2 - height**2) * ring
        for height in heights[abs(heights) < radius_mm]
    ]


def write_rtstruct(path, image, structures):
    """Write an RT structure set of the contours of each named structure, drawn on this image."""

    def item(**tags):
        dataset = Dataset()
        dataset.update(tags)
        return dataset

    series = item(SeriesInstanceUID=image.SeriesInstanceUID)
    frame = item(
        FrameOfReferenceUID=image.FrameOfReferenceUID,
        RTReferencedStudySequence=[item(RTReferencedSeriesSequence=[series])],
    )
    numbered = list(enumerate(structures.items(), 7))
    dataset = item(
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=generate_uid(),
        Modality="RTSTRUCT",
        PatientID=image.PatientID,
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=[item(ROINumber=n, ROIName=name) for n, (name, _) in numbered],
        ROIContourSequence=[
            item(
                ReferencedROINumber=number,
                ContourSequence=[
                    item(
                        ContourGeometricType="CLOSED_PLANAR",
                        NumberOfContourPoints=len(points),
                        ContourData=points.round(4).ravel().tolist(),
                    )
                    for points in contours
                ],
            )
            for number, (_, contours) in numbered
        ],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path
