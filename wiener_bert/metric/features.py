"""Per-signal features whose inner product is the squared Wiener norm. Every fast path uses this formula.

By Parseval's theorem, with `w_f = c_f |X_f|² / (|X_f|² + λ)²` and `u` the inverse transform of `w·X`,

    ‖v − δ‖² = Σ_f w_f |Y_f − X_f|² = ⟨w, |Y|²⟩ − 2⟨u, y⟩ + ⟨u, x⟩.
"""

import torch
from torch import Tensor

from .distance import infer_filter_shape
from .options import WienerOptions
from .spectra import (
    compute_bin_weights,
    compute_frequency_weights,
    compute_real_spectrum,
    compute_spectral_power,
    invert_real_spectrum,
)


def compute_source_terms(x: Tensor, options: WienerOptions, scale: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """Return `scale·w`, `(..., bins)`, and `scale·u`, `(..., d)`, for the 1-D signals `x`, `(..., d)`."""
    shape = infer_filter_shape(x, options)
    spectrum, weights = compute_frequency_weights(x, shape, options.epsilon, options.rel_epsilon)
    w = weights * (scale * compute_bin_weights(shape, x))
    return w, invert_real_spectrum(spectrum * w.unsqueeze(-2), x.shape[-1], shape[0])


def compute_pair_features(
    recon: Tensor,
    target: Tensor,
    options: WienerOptions,
    scale: Tensor | float = 1.0,
    *,
    per_row: bool = True,
) -> tuple[Tensor, Tensor]:
    """Compute features `a` of `recon` and `b` of `target` with `⟨a_i, b_j⟩ = scale·‖v − δ‖²`.

    Args:
        recon: Signals, `(..., m, d)`.
        target: Signals, `(..., n, d)`.
        options: Metric options for which `is_factorizable` is True.
        scale: The factor on the squared norm. A tensor gives one factor per source signal, and broadcasts.
        per_row: If False, drop a term that depends only on `i`, which does not affect a softmax or ranking over `j`.

    Returns:
        `a`, `(..., m, features)`, and `b`, `(..., n, features)`.
    """
    x, y = options.order_source_first(recon, target)
    w, u = compute_source_terms(x, options, scale)
    source_features, desired_features = (
        [w, u],
        [compute_spectral_power(compute_real_spectrum(y, infer_filter_shape(y, options))), -2 * y],
    )
    if per_row or options.mode == "reverse":
        source_features.append((u * x).sum(-1, keepdim=True))
        desired_features.append(torch.ones_like(y[..., :1]))
    return options.order_source_first(torch.cat(source_features, -1), torch.cat(desired_features, -1))
