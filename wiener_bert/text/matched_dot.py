"""The baseline that separates the effect of the Wiener distance from that of normalization and relative positions."""

from torch import Tensor

from ..attention.features import normalize_vectors
from ..attention.module import WienerSelfAttention
from ..utils.tensors import upcast

# The initial factor on the cosine of a query and a key, divided by √(head size).
COSINE_SCALE = 1.0


class MatchedDotAttention(WienerSelfAttention):
    """Dot-product attention with the noise, normalization, learned scale and phase shifts of the Wiener config."""

    def get_feature_spec(self) -> None:
        """Return None, which disables the Wiener kernels and the feature cache."""

    def compute_features(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, bool]:
        query, key = self.add_training_noise(upcast(query)), self.add_training_noise(upcast(key))
        if not self.has_qk_norm:
            return query * self.head_size**-0.5, key, True
        learned_factor = self.compute_gains()[2] / self.scale_gain
        scale = learned_factor[:, None, None] * (COSINE_SCALE * self.scaling)
        return normalize_vectors(query) * scale, normalize_vectors(key), True
