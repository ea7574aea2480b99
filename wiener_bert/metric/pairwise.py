"""Wiener distances between all pairs of 1-D signals, and k-nearest-neighbor search."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..utils.tensors import is_tracing, run_checkpointed
from .distance import compute_squared_norm, convert_norm_to_distance, infer_filter_shape, make_lag_weights
from .features import compute_pair_features
from .filters import build_residual_operator
from .options import WienerOptions
from .penalties import make_delta
from .selection import select_smallest
from .toeplitz import solve_direct_filters

# The maximum element count of a block's largest intermediate tensor.
BLOCK_SIZE = 2**21
SEARCH_BLOCK_ROWS = 2048

PairFunction = Callable[[Tensor, Tensor], Tensor]


def compute_in_blocks(function: PairFunction, x: Tensor, y: Tensor, elements_per_row: int) -> Tensor:
    """Apply `function` to blocks of rows of `x`, to bound peak memory.

    Args:
        function: Maps `(groups, m, d), (groups, n, d)` to `(groups, m, n)`.
        x: Signals, `(..., m, d)`.
        y: Signals, `(..., n, d)`. The leading axes broadcast with those of `x`.
        elements_per_row: The element count of the largest intermediate tensor of `function`, per row of `x`.

    Returns:
        The concatenated results, `(..., m, n)`.
    """
    batch_shape = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (signals.expand(*batch_shape, -1, -1).reshape(-1, *signals.shape[-2:]) for signals in (x, y))
    if is_tracing() or x.shape[0] * x.shape[1] * elements_per_row <= BLOCK_SIZE:
        result = function(x, y)
    else:
        rows_per_block = max(BLOCK_SIZE // elements_per_row, 1)
        groups_per_block = max(rows_per_block // x.shape[1], 1)
        result = torch.cat(
            [
                torch.cat([run_checkpointed(function, block, y_group) for block in x_group.split(rows_per_block, 1)], 1)
                for x_group, y_group in zip(x.split(groups_per_block), y.split(groups_per_block), strict=True)
            ]
        )
    return result.reshape(*batch_shape, *result.shape[-2:])


def _compute_norms_by_operator(x: Tensor, y: Tensor, weights: Tensor, lags: Tensor, options: WienerOptions) -> Tensor:
    """Compute all squared norms with one matrix per source signal, since the filter is affine in `y`."""
    shape, n = infer_filter_shape(x, options), x.shape[-1]
    delta, magnitudes = make_delta(shape, x.dtype, x.device)[lags], weights[lags].abs()
    if options.method == "direct":
        impulses = torch.eye(n, dtype=x.dtype, device=x.device).expand(*x.shape[:-1], n, n)
        operator = solve_direct_filters(x, impulses, shape, options.epsilon)[..., lags].mT * magnitudes[:, None]
        offset = (delta * magnitudes).expand(operator.shape[:-1])
    else:
        operator = (
            build_residual_operator(x, shape[0], lags, options.epsilon, options.rel_epsilon) * magnitudes[:, None]
        )
        offset = (x.unsqueeze(-2) @ operator.mT).squeeze(-2)
    weighted = torch.baddbmm(-offset.flatten(1)[:, None], y, operator.flatten(1, 2).mT)
    weighted = weighted.unflatten(-1, operator.shape[1:3])
    if options.clamp_min is not None:
        weighted = weighted.clamp_min((options.clamp_min - delta) * magnitudes)
    return torch.linalg.vector_norm(weighted, dim=-1).square().mT


def compute_pairwise_distances(recon: Tensor, target: Tensor, options: WienerOptions) -> Tensor:
    """Compute the distances between all pairs of 1-D signals.

    Args:
        recon: Signals, `(..., m, d)`.
        target: Signals, `(..., n, d)`.
        options: The metric options.

    Returns:
        The distances, `(..., m, n)`.
    """
    if options.is_factorizable:
        recon_features, target_features = compute_pair_features(recon, target, options)
        return convert_norm_to_distance(recon_features @ target_features.mT, options.squared)

    x, y = options.order_source_first(recon, target)
    weights, (length,) = make_lag_weights(x, options), infer_filter_shape(x, options)
    if weights is None or options.corr_norm is not None:
        # The `corr_norm` statistics are nonlinear in `y`. Broadcasting transforms each signal once per block.
        norms = compute_in_blocks(
            lambda x, y: compute_squared_norm(x[:, :, None], y[:, None], weights, options),
            x,
            y,
            4 * length * y.shape[-2],
        )
    else:
        lags = torch.arange(length, device=x.device)
        if not (is_tracing() or weights.requires_grad):
            lags = lags[weights != 0]
        compute_block = functools.partial(_compute_norms_by_operator, weights=weights, lags=lags, options=options)
        solver_elements = 4 * length**2 if options.method == "direct" else length
        norms = compute_in_blocks(compute_block, x, y, len(lags) * max(y.shape[-2:]) + solver_elements)
    return convert_norm_to_distance(norms if options.mode == "forward" else norms.mT, options.squared)


def find_nearest_neighbors(recon: Tensor, target: Tensor, k: int, options: WienerOptions) -> tuple[Tensor, Tensor]:
    """Find the `k` nearest rows of `target` for each row of `recon`.

    Args:
        recon: Queries, `(m, d)`.
        target: The corpus, `(n, d)`.
        k: The number of neighbors.
        options: The metric options.

    Returns:
        The distances in ascending order and the indices into `target`, both `(m, k)`.
    """
    results = [_search_corpus(queries, target, k, options) for queries in recon.split(SEARCH_BLOCK_ROWS)]
    distances, indices = zip(*results, strict=True)
    return torch.cat(distances), torch.cat(indices)


def _search_corpus(queries: Tensor, corpus: Tensor, k: int, options: WienerOptions) -> tuple[Tensor, Tensor]:
    best_distances = queries.new_empty(len(queries), 0)
    best_indices = best_distances.long()
    block_rows = max(2 * BLOCK_SIZE // max(len(queries), queries.shape[1]), k)
    for start in range(0, len(corpus), block_rows):
        distances = compute_pairwise_distances(queries, corpus[start : start + block_rows].to(queries.dtype), options)
        block_distances, indices = select_smallest(distances, min(k, distances.shape[1]))
        best_distances, kept_indices = torch.cat([best_distances, block_distances], 1).topk(k, largest=False)
        best_indices = torch.cat([best_indices, indices + start], 1).gather(1, kept_indices)
    if not options.is_factorizable:
        return best_distances, best_indices
    # The factorized form has catastrophic cancellation for near-duplicates, so recompute the top `k` pair by pair.
    block_rows = max(BLOCK_SIZE // (k * queries.shape[1]), 1)
    norms = [
        compute_squared_norm(
            *options.order_source_first(rows[:, None], corpus[neighbor_indices].to(rows.dtype)), None, options
        )
        for rows, neighbor_indices in zip(queries.split(block_rows), best_indices.split(block_rows), strict=True)
    ]
    best_distances, order = convert_norm_to_distance(torch.cat(norms), options.squared).sort()
    return best_distances, best_indices.gather(1, order)
