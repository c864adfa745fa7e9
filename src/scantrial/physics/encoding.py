"""The encoding operator: from an image to what each coil measures."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scantrial.physics.fourier import image_to_lines, lines_to_image, to_image, to_kspace
from scantrial.physics.gridding import sample_density
from scantrial.physics.nufft import Nufft, add_combined, channel_groups, fast_length
from scantrial.physics.transfer import sent


class Encoding:
    """y = A x: coil maps, then the centred orthonormal Fourier transform at the samples.

    `Encoding.of` makes one. Images are complex (batch, rows, columns). `forward`, `adjoint` and
    `normal` are differentiable in their argument, and in a trajectory's positions.

    >>> maps, line = torch.ones(1, 1, 4, 4), torch.tensor([0])
    >>> Encoding.of(maps, lines=line).forward(torch.ones(1, 4, 4)).abs().flatten()
    tensor([0., 0., 4., 0.])
    """

    def __init__(self, maps: Tensor) -> None:
        if maps.ndim != 4:
            raise ValueError("maps need the axes (batch, coils, rows, columns)")
        self.maps = maps.to(torch.complex64).resolve_conj().contiguous()
        self.shape = maps.shape[2], maps.shape[3]

    @staticmethod
    def of(
        maps: Tensor,
        *,
        lines: Tensor | None = None,
        mask: Tensor | None = None,
        trajectory: Tensor | None = None,
    ) -> "Encoding":
        """The operator for `maps` (batch, coils, rows, columns) and one kind of sampling.

        Args:
            lines: columns of k-space, as offsets from DC. Samples are (batch, coils, rows, lines).
            mask: (rows, columns) true where measured. Samples are the whole grid, zero elsewhere.
            trajectory: (samples, shots, 2) in cycles/FOV, down and across the image. Samples are
                (batch, coils, samples, shots).
        """
        match lines, mask, trajectory:
            case Tensor() as given, None, None:
                return _Lines(maps, given)
            case None, Tensor() as given, None:
                return _Mask(maps, given)
            case None, None, Tensor() as given:
                return TrajectoryEncoding(maps, given)
        raise ValueError("give one of lines, mask and trajectory, as a tensor")

    def forward(self, images: Tensor) -> Tensor:
        """A x."""
        raise NotImplementedError

    def adjoint(self, samples: Tensor) -> Tensor:
        """A^H y."""
        raise NotImplementedError

    def normal(self, images: Tensor) -> Tensor:
        """A^H A x."""
        if torch.is_grad_enabled() and (images.requires_grad or self.learns):
            return self.adjoint(self.forward(images))
        return self._convolved(self._checked(images))

    @property
    def learns(self) -> bool:
        """Whether the operator itself needs a gradient."""
        return self.maps.requires_grad

    @property
    def _transfer(self) -> Tensor:
        """The spectrum of the point-spread function, unshifted, over the last one or two axes."""
        raise NotImplementedError

    @cached_property
    def _conjugate_maps(self) -> Tensor:
        return self.maps.detach().conj().resolve_conj()

    @cached_property
    def _convolution(self) -> tuple[Tensor, dict[torch.Size, Tensor]]:
        return (self._transfer / self._transfer.numel()).to(torch.complex64), {}

    def _convolved(self, images: Tensor) -> Tensor:
        """A^H A x as a convolution, which needs no shift, and for lines no FFT along them."""
        transfer, buffers = self._convolution
        dim = (-2, -1)[-transfer.ndim :]
        grid, (rows, columns) = (self.shape[0], *transfer.shape)[-2:], self.shape
        result = torch.zeros_like(images)
        for items, coils in channel_groups(self.maps, math.prod(grid)):
            own = self.maps[items, coils]
            if own.shape not in buffers:
                buffers[own.shape] = own.new_zeros(*own.shape[:2], *grid)
            padded = buffers[own.shape]
            torch.mul(own, images[items, None], out=padded[..., :rows, :columns])
            spectra = torch.fft.fftn(padded, dim=dim).mul_(transfer)
            blurred = torch.fft.ifftn(spectra, dim=dim, norm="forward")[..., :rows, :columns]
            add_combined(result[items], blurred, self._conjugate_maps[items, coils])
        return result

    def _checked(self, images: Tensor) -> Tensor:
        if images.shape != (expected := (len(self.maps), *self.shape)):
            raise ValueError(f"images must be {expected}, as the maps are, not {(*images.shape,)}")
        return images.to(torch.complex64)

    def _coil_images(self, images: Tensor) -> Tensor:
        return self.maps * self._checked(images)[:, None]

    def _combined(self, coil_images: Tensor) -> Tensor:
        return (coil_images * self.maps.conj()).sum(dim=1)


class _Lines(Encoding):
    def __init__(self, maps: Tensor, lines: Tensor) -> None:
        super().__init__(maps)
        self.lines, width = lines, self.shape[1]
        if lines.is_cpu and (lines.min() < -(width // 2) or lines.max() > (width - 1) // 2):
            raise ValueError(f"lines are offsets from DC, and must lie within a width of {width}")

    def forward(self, images: Tensor) -> Tensor:
        return image_to_lines(self._coil_images(images), self.lines)

    def adjoint(self, samples: Tensor) -> Tensor:
        return self._combined(lines_to_image(samples, self.lines, self.shape[1]))

    @cached_property
    def _transfer(self) -> Tensor:
        places = self.lines % self.shape[1]  # `bincount` would make the host wait for a GPU
        return places.new_zeros(self.shape[1]).index_add_(0, places, torch.ones_like(places))


class _Mask(Encoding):
    def __init__(self, maps: Tensor, mask: Tensor) -> None:
        super().__init__(maps)
        self.mask = mask.bool().expand(self.shape)

    def forward(self, images: Tensor) -> Tensor:
        return to_kspace(self._coil_images(images)) * self.mask

    def adjoint(self, samples: Tensor) -> Tensor:
        return self._combined(to_image(samples * self.mask))

    @cached_property
    def _transfer(self) -> Tensor:
        transfer = torch.fft.ifftshift(self.mask)
        return transfer[0] if (transfer == transfer[0]).all() else transfer


class TrajectoryEncoding(Encoding):
    """`sample`, `spread` and `position_gradient` are the raw steps, for solvers' own gradients."""

    def __init__(self, maps: Tensor, trajectory: Tensor, plan: Nufft | None = None) -> None:
        super().__init__(maps)
        if trajectory.ndim != 3 or trajectory.shape[2] != 2:
            raise ValueError("a trajectory needs the axes (samples, shots, 2)")
        if maps.requires_grad:
            raise ValueError("along a trajectory there is no gradient for the maps: detach them")
        self.trajectory = trajectory
        self._samples, self._shots = trajectory.shape[:2]
        self.points = trajectory.transpose(0, 1).reshape(-1, 2)  # neighbours share their cells
        self._plan = plan or Nufft(self.points, self.shape)
        self._tapered = self.maps * self._plan.taper

    def with_maps(self, maps: Tensor) -> "TrajectoryEncoding":
        """The same sampling under other maps of this shape, without planning it again."""
        return TrajectoryEncoding(maps, self.trajectory, self._plan)

    @property
    def learns(self) -> bool:
        return self.points.requires_grad

    @cached_property
    def _densities(self) -> tuple[Tensor, Tensor]:
        return sample_density(self.points.detach(), self.shape)

    @property
    def density(self) -> Tensor:
        """(samples, shots) about how many samples share each one's cell of k-space."""
        return self._densities[1].view(self._shots, self._samples).T

    @cached_property
    def preconditioner(self) -> Tensor | None:
        """(rows, columns) a filter, with DC at index 0, that evens out the crowded centre.

        Applied on both sides of A^H A, it halves the steps that CG needs. Where samples are sparse
        it is flat, so that it does not favour what was never measured. One coil that leaves most
        cells empty gets none: CG is quick there, and the filter would leak into the gaps.
        """
        counts, around = self._densities
        if self.maps.shape[1] == 1 and 2 * counts.count_nonzero() < counts.numel():
            return None
        for axis in (0, 1):  # the coils blur k-space by about a cell
            counts = counts / 2 + (counts.roll(1, axis) + counts.roll(-1, axis)) / 4
        sparse = around[:: len(around) // 1000 + 1].quantile(0.25)
        return counts.clamp_min(0.4 * sparse).rsqrt().to(torch.complex64)

    def forward(self, images: Tensor) -> Tensor:
        samples = _Sample.apply(self._checked(images), self.points, self)
        return samples.unflatten(0, (self._shots, self._samples)).permute(2, 3, 1, 0)

    def adjoint(self, samples: Tensor) -> Tensor:
        if samples.shape != (expected := (*self.maps.shape[:2], self._samples, self._shots)):
            raise ValueError(f"samples must be {expected}, not {(*samples.shape,)}")
        by_point = samples.to(torch.complex64).permute(3, 2, 0, 1).flatten(0, 1)
        return _Spread.apply(by_point, self.points, self)

    def sample(self, images: Tensor, slopes: bool = False) -> list[Tensor]:
        """A x as (points, batch, coils), and with `slopes` its derivatives down and across."""
        return self._plan.sample(images, self._tapered, slopes)

    def spread(self, samples: Tensor) -> Tensor:
        """A^H y, from (points, batch, coils)."""
        return self._plan.spread(samples, self._tapered)

    @staticmethod
    def position_gradient(samples: Tensor, slopes: list[Tensor]) -> Tensor:
        """(points, 2) the derivative of Re <samples, A x>, given the slopes of A x."""
        parts = torch.view_as_real(samples.resolve_conj()).flatten(1)
        products = [(parts * torch.view_as_real(slope).flatten(1)).sum(1) for slope in slopes]
        return torch.stack(products, dim=1)

    def _convolved(self, images: Tensor) -> Tensor:
        # Interpolation costs about the same for one coil as for eight; a larger FFT does not.
        channels = max(8 / math.prod(self.maps.shape[:2]), 1)
        if len(self.points) * channels < 0.7 * math.prod(self.shape):
            return self.spread(self.sample(images)[0])
        return super()._convolved(images)

    @cached_property
    def _transfer(self) -> Tensor:
        # A^H A convolves with a point spread twice the image's size (it is Toeplitz). Each quarter
        # of that is the adjoint of a shifted point, so the one plan serves.
        device, size = self.maps.device, torch.tensor(self.shape)
        corners = torch.tensor([[0, 0], [0, -1], [-1, 0], [-1, -1]])
        shifts = sent((size // 2 + corners * size) / size.double(), device)
        angles = 2 * math.pi * (self.points.detach().double() @ shifts.T).frac().float()
        waves = torch.polar(torch.ones_like(angles), angles)[:, :, None]
        taper = self._plan.taper.to(torch.complex64).expand(4, 1, -1, -1)
        quarters = self._plan.spread(waves, taper) / math.sqrt(math.prod(self.shape))
        rows, columns = self.shape
        spread = quarters.new_zeros(fast_length(2 * rows), fast_length(2 * columns))
        spread[:rows, :columns], spread[:rows, -columns:] = quarters[:2]
        spread[-rows:, :columns], spread[-rows:, -columns:] = quarters[2:]
        return torch.fft.fft2(spread).real


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, points: Tensor, operator: TrajectoryEncoding) -> Tensor:
        samples, *slopes = operator.sample(images, ctx.needs_input_grad[1])
        ctx.operator = operator
        ctx.save_for_backward(*slopes)
        return samples

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        for_images, for_points, _ = ctx.needs_input_grad
        return (
            ctx.operator.spread(gradient) if for_images else None,
            ctx.operator.position_gradient(gradient, ctx.saved_tensors) if for_points else None,
            None,
        )


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, samples: Tensor, points: Tensor, operator: TrajectoryEncoding) -> Tensor:
        ctx.operator = operator
        ctx.save_for_backward(samples if ctx.needs_input_grad[1] else None)
        return operator.spread(samples)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        sampled, *slopes = ctx.operator.sample(gradient, ctx.needs_input_grad[1])
        moved = ctx.operator.position_gradient(*ctx.saved_tensors, slopes) if slopes else None
        return sampled, moved, None
