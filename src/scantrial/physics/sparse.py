"""Real sparse matrices that multiply complex dense ones, on any device."""

from dataclasses import dataclass
from typing import Self

import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Sparse:
    """A matrix in compressed sparse row (CSR) format.

    Attributes:
        starts: (rows + 1,) row i holds the entries from `starts[i]` up to `starts[i + 1]`.
        columns: (entries,) the column of each entry, in int32.
        values: (entries,) its value, in float32.
    """

    starts: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def of(cls, matrix: sparse.csr_array | sparse.csc_array, device: torch.device) -> Self:
        """Convert a SciPy matrix.

        Args:
            matrix: A CSR matrix, which is copied, or a CSC matrix, which gives its transpose.
            device: The device of the result.
        """
        starts, columns, values = map(
            torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data)
        )
        return cls(starts.int().to(device), columns.int().to(device), values.float().to(device))

    def transpose(self, num_columns: int) -> Self:
        """Return the transpose of this matrix, which has `num_columns` columns."""
        if not self.values.is_cpu:
            return self.transpose_by_sorting(num_columns)
        arrays = tuple(tensor.numpy() for tensor in (self.values, self.columns, self.starts))
        matrix = sparse.csr_array(arrays, shape=(len(self.starts) - 1, num_columns))
        return self.of(matrix.tocsc(), self.values.device)

    def transpose_by_sorting(self, num_columns: int) -> Self:
        """Transpose without leaving the device. On a CPU, this is slower than SciPy."""
        columns, order = self.columns.sort(stable=True)
        all_columns = torch.arange(num_columns + 1, dtype=columns.dtype, device=columns.device)
        rows = torch.searchsorted(self.starts, order.int(), right=True, out_int32=True) - 1
        starts = torch.searchsorted(columns, all_columns, out_int32=True)
        return type(self)(starts, rows, self.values[order])

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Multiply `dense` (columns, ...) in complex64, to give (rows, ...)."""
        # An embedding bag computes exactly this product, several times faster than torch.sparse.
        product = functional.embedding_bag(
            self.columns,
            torch.view_as_real(dense.resolve_conj().contiguous()).flatten(1),
            self.starts,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )
        return product.view(torch.complex64).view(-1, *dense.shape[1:])
