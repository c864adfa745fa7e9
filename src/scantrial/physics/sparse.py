"""Real sparse matrices that multiply complex dense ones, on any device."""

from dataclasses import dataclass
from typing import Self

import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Sparse:
    """Compressed rows: row i has `values` at `columns`, from `starts[i]` up to `starts[i + 1]`."""

    starts: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def of(cls, matrix: sparse.csr_array | sparse.csc_array, device: torch.device) -> Self:
        """The rows of a CSR matrix, or the columns of a CSC one."""
        starts, columns, values = map(
            torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data)
        )
        return cls(starts.int().to(device), columns.int().to(device), values.float().to(device))

    def transposed(self, width: int) -> Self:
        if not self.values.is_cpu:
            return self.transposed_by_sorting(width)
        parts = tuple(part.numpy() for part in (self.values, self.columns, self.starts))
        matrix = sparse.csr_array(parts, shape=(len(self.starts) - 1, width))
        return self.of(matrix.tocsc(), self.values.device)

    def transposed_by_sorting(self, width: int) -> Self:
        """Slower than SciPy on a CPU, but it never leaves the device."""
        columns, order = self.columns.sort(stable=True)
        every = torch.arange(width + 1, dtype=columns.dtype, device=columns.device)
        rows = torch.searchsorted(self.starts, order.int(), right=True, out_int32=True) - 1
        starts = torch.searchsorted(columns, every, out_int32=True)
        return type(self)(starts, rows, self.values[order])

    def __matmul__(self, dense: Tensor) -> Tensor:
        """The product with complex64 (columns, ...)."""
        # An embedding bag is this very product, and several times faster than torch.sparse.
        product = functional.embedding_bag(
            self.columns,
            torch.view_as_real(dense.resolve_conj().contiguous()).flatten(1),
            self.starts,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )
        return product.view(torch.complex64).view(-1, *dense.shape[1:])
