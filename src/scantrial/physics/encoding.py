"""The encoding operator, which maps an image to the k-space samples that each coil measures."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scantrial.device import to_device
from scantrial.physics.fourier import image_to_lines, lines_to_image, to_image, to_kspace
from scantrial.physics.gridding import sample_density
from scantrial.physics.nufft import Nufft, add_coil_combination, channel_groups, fast_length


class Encoding:
    """The SENSE operator y = A x: coil maps, then a Fourier transform at the sampled positions.

    Coil c, with the map S_c, measures this at the k-space position k (in cycles/FOV):

        y_c(k) = sum_r S_c(r) x(r) exp(-2 pi i k . r) / sqrt(rows columns)

    where r is a pixel's offset from the centre of the image, as a fraction of the field of view.

    Make one with `Encoding.of`. Images are complex (batch, rows, columns). `forward`, `adjoint`
    and `normal` are differentiable in their argument, in a trajectory and in line weights.

    Example:
        >>> maps, image = torch.ones(1, 1, 4, 4), torch.ones(1, 4, 4)
        >>> encoding = Encoding.of(maps, lines=torch.tensor([0]))
        >>> encoding.forward(image).abs().flatten()  # a flat image has signal only at DC
        tensor([0., 0., 4., 0.])
    """

    line_weights: Tensor | None = None  # (batch, lines), if `of` was called with `weights`

    def __init__(self, maps: Tensor) -> None:
        if maps.ndim != 4:
            raise ValueError(
                f"maps must have the axes (batch, coils, rows, columns), but their shape is "
                f"{tuple(maps.shape)}. For a single slice, pass maps[None]."
            )
        self.maps = maps.to(torch.complex64).resolve_conj().contiguous()
        self.shape = maps.shape[2], maps.shape[3]

    @staticmethod
    def of(
        maps: Tensor,
        *,
        lines: Tensor | None = None,
        mask: Tensor | None = None,
        trajectory: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> "Encoding":
        """Build the operator for one kind of sampling: `lines`, a `mask` or a `trajectory`.

        Args:
            maps: (batch, coils, rows, columns) coil sensitivities. A batch of one serves any
                number of images, such as a cine's frames.
            lines: (lines,) the measured columns of k-space, as integer offsets from DC. Samples
                are (batch, coils, rows, lines).
            mask: (rows, columns) true where k-space is measured. Samples are (batch, coils, rows,
                columns), and zero outside the mask.
            trajectory: (samples, shots, 2) positions in cycles/FOV, down and across the image.
                Samples are (batch, coils, samples, shots).
            weights: (batch, lines) a real factor w for each of `lines`, which makes the operator
                diag(w) A. A mask that is being learned receives its gradient through these.

        Example:
            >>> maps, lines = torch.ones(1, 1, 4, 4), torch.tensor([-1, 0])
            >>> weights = torch.tensor([[1.0, 0.5]], requires_grad=True)
            >>> encoding = Encoding.of(maps, lines=lines, weights=weights)
            >>> encoding.forward(torch.ones(1, 4, 4)).abs().square().sum().backward()
            >>> weights.grad.round()
            tensor([[ 0., 16.]])
        """
        if weights is not None and lines is None:
            raise ValueError("weights apply only to Cartesian lines. Pass lines=... with them.")
        match lines, mask, trajectory:
            case Tensor() as offsets, None, None:
                if weights is None:
                    return _Lines(maps, offsets)
                return _WeightedLines(maps, offsets, weights)
            case None, Tensor() as is_sampled, None:
                return _Mask(maps, is_sampled)
            case None, None, Tensor() as positions:
                return TrajectoryEncoding(maps, positions)
        raise ValueError("Pass exactly one of lines, mask and trajectory, as a torch tensor.")

    def forward(self, images: Tensor) -> Tensor:
        """Return the samples A x of `images` (batch, rows, columns). `of` gives their shape."""
        raise NotImplementedError

    def adjoint(self, samples: Tensor) -> Tensor:
        """Return the images A^H y (batch, rows, columns), with no density compensation."""
        raise NotImplementedError

    def normal(self, images: Tensor) -> Tensor:
        """Return A^H A x for `images` (batch, rows, columns), in the same shape."""
        if torch.is_grad_enabled() and (images.requires_grad or self.requires_grad):
            return self.adjoint(self.forward(images))
        return self._fast_normal(self._check_images(images))

    @property
    def requires_grad(self) -> bool:
        """Whether the maps or the sampling need a gradient."""
        return self.maps.requires_grad or self.learned_sampling is not None

    # The conjugate gradient solver computes its gradient outside autograd. It reaches a
    # sampling that is being learned through the next four members.

    @property
    def learned_sampling(self) -> Tensor | None:
        """The trajectory's points or the line weights, if they need a gradient."""
        return None

    def record(self, images: Tensor) -> list[Tensor]:
        """Sample `images` (batch, rows, columns), keeping all that `normal_gradient` needs."""
        raise NotImplementedError

    def normal_from_record(self, record: list[Tensor]) -> Tensor:
        """Return A^H A x (batch, rows, columns) from the `record` of x."""
        raise NotImplementedError

    def normal_gradient(self, left: list[Tensor], right: list[Tensor]) -> Tensor:
        """Differentiate Re <u, A^H A v> by `learned_sampling`, from the records of u and v."""
        raise NotImplementedError

    @property
    def _transfer_function(self) -> Tensor:
        """The spectrum of the point-spread function over the last one or two axes, DC first."""
        raise NotImplementedError

    @cached_property
    def _conjugate_maps(self) -> Tensor:
        return self.maps.detach().conj().resolve_conj()

    @cached_property
    def _convolution(self) -> tuple[Tensor, dict[torch.Size, Tensor]]:
        """The transfer function with the FFT's scale folded in, and zero-padded work buffers."""
        transfer = self._transfer_function
        return (transfer / transfer.numel()).to(torch.complex64), {}

    def _fast_normal(self, images: Tensor) -> Tensor:
        """Apply A^H A as a convolution, without recording gradients.

        A convolution needs no FFT shifts, and for whole lines it needs no FFT along the readout.
        """
        transfer, buffers = self._convolution
        dim = (-2, -1)[-transfer.ndim :]
        rows, columns = self.shape
        grid = (rows, *transfer.shape)[-2:]
        result = torch.zeros_like(images)
        all_maps = _for_each(self.maps, len(images))
        conjugate_maps = _for_each(self._conjugate_maps, len(images))
        for items, coils in channel_groups(all_maps, math.prod(grid)):
            maps = all_maps[items, coils]
            if maps.shape not in buffers:
                buffers[maps.shape] = maps.new_zeros(*maps.shape[:2], *grid)
            padded = buffers[maps.shape]
            torch.mul(maps, images[items, None], out=padded[..., :rows, :columns])
            spectra = torch.fft.fftn(padded, dim=dim).mul_(transfer)
            blurred = torch.fft.ifftn(spectra, dim=dim, norm="forward")[..., :rows, :columns]
            add_coil_combination(result[items], blurred, conjugate_maps[items, coils])
        return result

    def _check_images(self, images: Tensor) -> Tensor:
        """Return `images` as complex64, or raise if their shape does not match the maps."""
        expected = (len(self.maps), *self.shape)
        if images.shape[1:] != self.shape or len(self.maps) not in (1, len(images)):
            raise ValueError(
                f"images must be {expected}, the (batch, rows, columns) of the coil maps, but "
                f"their shape is {tuple(images.shape)}."
            )
        return images.to(torch.complex64)

    def _expand_coils(self, images: Tensor) -> Tensor:
        return self.maps * self._check_images(images)[:, None]

    def _combine_coils(self, coil_images: Tensor) -> Tensor:
        return (coil_images * self.maps.conj()).sum(dim=1)


class _Lines(Encoding):
    """Cartesian sampling of whole lines, of which only the measured ones are stored."""

    def __init__(self, maps: Tensor, lines: Tensor) -> None:
        super().__init__(maps)
        self.lines, width = lines, self.shape[1]
        if lines.is_cpu and (lines.min() < -(width // 2) or lines.max() > (width - 1) // 2):
            raise ValueError(f"lines are offsets from DC, and must lie within a width of {width}")

    def forward(self, images: Tensor) -> Tensor:
        return image_to_lines(self._expand_coils(images), self.lines)

    def adjoint(self, samples: Tensor) -> Tensor:
        return self._combine_coils(lines_to_image(samples, self.lines, self.shape[1]))

    @cached_property
    def _transfer_function(self) -> Tensor:
        indices = self.lines % self.shape[1]  # `bincount` would make the host wait for a GPU
        return indices.new_zeros(self.shape[1]).index_add_(0, indices, torch.ones_like(indices))


class _WeightedLines(_Lines):
    """The operator diag(w) A, with a real weight w for each line of each image in the batch."""

    line_weights: Tensor

    def __init__(self, maps: Tensor, lines: Tensor, weights: Tensor) -> None:
        super().__init__(maps, lines)
        expected = (len(weights) if len(maps) == 1 else len(maps), len(lines))
        if weights.shape != expected or weights.is_complex():
            raise ValueError(
                f"weights must be real and {expected}, one for each image and line, but they are "
                f"{weights.dtype} with the shape {tuple(weights.shape)}."
            )
        self.line_weights = weights.float()

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images) * self.line_weights[:, None, None]

    def adjoint(self, samples: Tensor) -> Tensor:
        return super().adjoint(samples * self.line_weights[:, None, None])

    @property
    def learned_sampling(self) -> Tensor | None:
        return self.line_weights if self.line_weights.requires_grad else None

    def record(self, images: Tensor) -> list[Tensor]:
        return [super().forward(images)]  # before weighting, since a weight may be zero

    def normal_from_record(self, record: list[Tensor]) -> Tensor:
        return super().adjoint(record[0] * self.line_weights.square()[:, None, None])

    def normal_gradient(self, left: list[Tensor], right: list[Tensor]) -> Tensor:
        # Re <u, A^H A v> is the sum over lines of w^2 times the product of their samples.
        products = (left[0].conj() * right[0]).real.sum(dim=(1, 2))
        return (2 * self.line_weights * products).sum_to_size(self.line_weights.shape)

    def _fast_normal(self, images: Tensor) -> Tensor:
        # The transfer function is w^2, so unlike the base class's it differs from image to image.
        width = self.shape[1]
        transfer = self.line_weights.new_zeros(len(self.line_weights), width)
        transfer.index_add_(1, self.lines % width, self.line_weights.square())
        spectra = torch.fft.fft(self._expand_coils(images)).mul_(transfer[:, None, None])
        result = torch.zeros_like(images)
        add_coil_combination(result, torch.fft.ifft(spectra), self._conjugate_maps)
        return result


class _Mask(Encoding):
    """Any Cartesian sampling, with samples stored on the whole grid."""

    def __init__(self, maps: Tensor, mask: Tensor) -> None:
        super().__init__(maps)
        self.mask = mask.bool().expand(self.shape)

    def forward(self, images: Tensor) -> Tensor:
        return to_kspace(self._expand_coils(images)) * self.mask

    def adjoint(self, samples: Tensor) -> Tensor:
        return self._combine_coils(to_image(samples * self.mask))

    @cached_property
    def _transfer_function(self) -> Tensor:
        transfer = torch.fft.ifftshift(self.mask)
        has_whole_lines = (transfer == transfer[0]).all()
        return transfer[0] if has_whole_lines else transfer


class TrajectoryEncoding(Encoding):
    """Non-Cartesian sampling, by the NUFFT.

    Args:
        maps: (batch, coils, rows, columns) coil sensitivities, which must not need a gradient.
        trajectory: (samples, shots, 2) positions in cycles/FOV, down and across the image.
        plan: A NUFFT that was already planned for this trajectory and matrix.
    """

    def __init__(self, maps: Tensor, trajectory: Tensor, plan: Nufft | None = None) -> None:
        super().__init__(maps)
        if trajectory.ndim != 3 or trajectory.shape[2] != 2:
            raise ValueError(
                f"A trajectory must have the axes (samples, shots, 2), but its shape is "
                f"{tuple(trajectory.shape)}. For a single shot, pass trajectory[:, None]."
            )
        if maps.requires_grad:
            raise ValueError(
                "The NUFFT has no gradient for the coil maps. With a trajectory, pass "
                "maps.detach()."
            )
        self.trajectory = trajectory
        self._num_samples, self._num_shots = trajectory.shape[:2]
        # Points run shot by shot, so that neighbours in memory touch the same grid cells.
        self.points = trajectory.transpose(0, 1).reshape(-1, 2)
        self._plan = plan or Nufft(self.points, self.shape)
        self._apodised_maps = self.maps * self._plan.apodisation

    def with_maps(self, maps: Tensor) -> "TrajectoryEncoding":
        """Return the operator for other `maps` of the same matrix, reusing the NUFFT's plan."""
        return TrajectoryEncoding(maps, self.trajectory, self._plan)

    @cached_property
    def _densities(self) -> tuple[Tensor, Tensor]:
        return sample_density(self.points.detach(), self.shape)

    @property
    def density(self) -> Tensor:
        """(samples, shots) the sampling density at each sample, in samples per k-space cell."""
        _, at_points = self._densities
        return at_points.view(self._num_shots, self._num_samples).T

    @cached_property
    def preconditioner(self) -> Tensor | None:
        """(rows, columns) the k-space filter 1 / sqrt(density), with DC at index 0.

        Applied on both sides of A^H A, it halves the steps that CG needs. It is flat where samples
        are sparse, so that it does not favour what was never measured. It is None for a single
        coil that leaves most cells empty: CG is quick there, and the filter would leak into gaps.
        """
        on_grid, at_points = self._densities
        if self.maps.shape[1] == 1 and 2 * on_grid.count_nonzero() < on_grid.numel():
            return None
        for axis in (0, 1):  # the coils blur k-space by about a cell
            on_grid = on_grid / 2 + (on_grid.roll(1, axis) + on_grid.roll(-1, axis)) / 4
        low_density = at_points[:: len(at_points) // 1000 + 1].quantile(0.25)
        return on_grid.clamp_min(0.4 * low_density).rsqrt().to(torch.complex64)

    def forward(self, images: Tensor) -> Tensor:
        samples = _ForwardNufft.apply(self._check_images(images), self.points, self)
        return samples.unflatten(0, (self._num_shots, self._num_samples)).permute(2, 3, 1, 0)

    def adjoint(self, samples: Tensor) -> Tensor:
        expected = (*self.maps.shape[:2], self._num_samples, self._num_shots)
        if samples.shape[1:] != expected[1:] or len(self.maps) not in (1, len(samples)):
            raise ValueError(
                f"samples must be {expected}, that is (batch, coils, samples, shots), but their "
                f"shape is {tuple(samples.shape)}."
            )
        by_point = samples.to(torch.complex64).permute(3, 2, 0, 1).flatten(0, 1)
        return _AdjointNufft.apply(by_point, self.points, self)

    def sample(self, images: Tensor, with_derivatives: bool = False) -> list[Tensor]:
        """Compute A x outside autograd.

        Args:
            images: (batch, rows, columns).
            with_derivatives: Whether to append the derivatives by position, down and across.

        Returns:
            One or three tensors (points, batch, coils), of which the first holds the samples.
        """
        return self._plan.sample(
            images, _for_each(self._apodised_maps, len(images)), with_derivatives
        )

    def spread(self, samples: Tensor) -> Tensor:
        """Compute A^H y outside autograd, from `samples` (points, batch, coils)."""
        return self._plan.spread(samples, _for_each(self._apodised_maps, samples.shape[1]))

    @property
    def learned_sampling(self) -> Tensor | None:
        return self.points if self.points.requires_grad else None

    def record(self, images: Tensor) -> list[Tensor]:
        return self.sample(images, with_derivatives=True)

    def normal_from_record(self, record: list[Tensor]) -> Tensor:
        return self.spread(record[0])

    def normal_gradient(self, left: list[Tensor], right: list[Tensor]) -> Tensor:
        return _position_gradient(left[0], right[1:]) + _position_gradient(right[0], left[1:])

    def _fast_normal(self, images: Tensor) -> Tensor:
        # Few points are quicker to sample and spread than to convolve on a doubled grid.
        # Interpolation costs about the same for one coil as for eight; a larger FFT does not.
        cost_per_point = max(8 / math.prod(self.maps.shape[:2]), 1)
        if len(self.points) * cost_per_point < 0.7 * math.prod(self.shape):
            return self.spread(self.sample(images)[0])
        return super()._fast_normal(images)

    @cached_property
    def _transfer_function(self) -> Tensor:
        # A^H A is Toeplitz: it convolves with a point-spread function (PSF) twice the image's
        # size. Each quadrant of that is the adjoint of a shifted point, so the same plan serves.
        device, size = self.maps.device, torch.tensor(self.shape)
        corners = torch.tensor([[0, 0], [0, -1], [-1, 0], [-1, -1]])
        shifts = to_device((size // 2 + corners * size) / size.double(), device)
        angles = 2 * math.pi * (self.points.detach().double() @ shifts.T).frac().float()
        phase_ramps = torch.polar(torch.ones_like(angles), angles)[:, :, None]
        apodisation = self._plan.apodisation.to(torch.complex64).expand(4, 1, -1, -1)
        quadrants = self._plan.spread(phase_ramps, apodisation) / math.sqrt(math.prod(self.shape))
        rows, columns = self.shape
        psf = quadrants.new_zeros(fast_length(2 * rows), fast_length(2 * columns))
        psf[:rows, :columns], psf[:rows, -columns:] = quadrants[:2]
        psf[-rows:, :columns], psf[-rows:, -columns:] = quadrants[2:]
        return torch.fft.fft2(psf).real


def _for_each(maps: Tensor, batch: int) -> Tensor:
    """Return coil maps (batch, coils, rows, columns), repeating a single set without copying it."""
    return maps.expand(batch, -1, -1, -1)


def _position_gradient(samples: Tensor, derivatives: list[Tensor]) -> Tensor:
    """Return the gradient (points, 2) of Re <samples, A x>, given the `derivatives` of A x."""
    real_samples = torch.view_as_real(samples.resolve_conj()).flatten(1)
    by_axis = [
        (real_samples * torch.view_as_real(derivative).flatten(1)).sum(1)
        for derivative in derivatives
    ]
    return torch.stack(by_axis, dim=1)


class _ForwardNufft(torch.autograd.Function):
    """A x along a trajectory, with gradients for the images and the points."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, points: Tensor, encoding: TrajectoryEncoding) -> Tensor:
        samples, *derivatives = encoding.sample(images, with_derivatives=ctx.needs_input_grad[1])
        ctx.encoding = encoding
        ctx.save_for_backward(*derivatives)
        return samples

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_samples: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        grad_images = grad_points = None
        if ctx.needs_input_grad[0]:
            grad_images = ctx.encoding.spread(grad_samples)
        if ctx.needs_input_grad[1]:
            grad_points = _position_gradient(grad_samples, ctx.saved_tensors)
        return grad_images, grad_points, None


class _AdjointNufft(torch.autograd.Function):
    """A^H y along a trajectory, with gradients for the samples and the points."""

    @staticmethod
    def forward(ctx: Any, samples: Tensor, points: Tensor, encoding: TrajectoryEncoding) -> Tensor:
        ctx.encoding = encoding
        ctx.save_for_backward(samples if ctx.needs_input_grad[1] else None)
        return encoding.spread(samples)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_images: Tensor) -> tuple[Tensor, Tensor | None, None]:
        needs_grad_points = ctx.needs_input_grad[1]
        grad_samples, *derivatives = ctx.encoding.sample(grad_images, needs_grad_points)
        if not needs_grad_points:
            return grad_samples, None, None
        (samples,) = ctx.saved_tensors
        return grad_samples, _position_gradient(samples, derivatives), None
