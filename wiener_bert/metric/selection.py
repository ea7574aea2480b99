"""Fast top-k selection of the smallest values in each row."""

import torch
from torch import Tensor

GROUP_SIZE = 16


def select_smallest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Compute `values.topk(count, largest=False)` for a matrix.

    `amin` is vectorized and `topk` is not. The result lies within the `count` column groups with the smallest minima,
    so `topk` runs only on those.

    Args:
        values: A matrix, `(rows, columns)`.
        count: The number of values to select per row.

    Returns:
        The smallest values in ascending order and their column indices, both `(rows, count)`.
    """
    row_count, column_count = values.shape
    group_count = column_count // GROUP_SIZE
    if group_count < 4 * count:
        return values.topk(count, largest=False)
    grouped_column_count = group_count * GROUP_SIZE
    best_groups = (
        values[:, :grouped_column_count]
        .unflatten(1, (GROUP_SIZE, group_count))
        .amin(1)
        .topk(count, largest=False)
        .indices
    )
    member_indices = (
        best_groups[:, :, None] + torch.arange(0, grouped_column_count, group_count, device=values.device)
    ).flatten(1)
    candidates = torch.cat(
        [member_indices, torch.arange(grouped_column_count, column_count, device=values.device).expand(row_count, -1)],
        1,
    )
    smallest_values, candidate_indices = values.gather(1, candidates).topk(count, largest=False)
    return smallest_values, candidates.gather(1, candidate_indices)
