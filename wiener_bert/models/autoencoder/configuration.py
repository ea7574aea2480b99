"""The config of the Transformer autoencoder."""

import math
from typing import Any, ClassVar, Self

from ...saving.checkpoints import PortableConfig, check_format
from ...utils.checks import check_choice, check_count

FORMAT_VERSION = 2
POSITIVE_SIZE_FIELDS = (
    "num_features",
    "num_tokens",
    "hidden_size",
    "num_attention_heads",
    "latent_size",
    "cell_size",
)


class AutoencoderConfig(PortableConfig):
    """The config of `TransformerAutoencoder`.

    Args:
        num_features: The number of features per row. `image_shape` overrides it.
        image_shape: `(height, width)` if rows are images, whose tokens are then patches.
        patch_size: The side length of a patch. None selects 4, or the size that gives at most 4 patches per side.
        num_tokens: The number of tokens per table row. For the masked decoder, it is an upper bound.
        levels: If set, each feature is one token, quantized to this many levels between 0 and 1.
        hidden_size: The width of a token.
        num_hidden_layers: The number of Transformer blocks.
        num_attention_heads: The number of heads, which must divide `hidden_size`.
        intermediate_size: The hidden width of each feed-forward network.
        dropout: The dropout probability.
        attention: `"wiener"` or `"dot"`.
        norm_first: Whether layer normalization precedes each sublayer (pre-norm) or follows it (post-norm).
        latent_size: The width of the bottleneck.
        decoder: `"dense"` or `"transformer"`, which reconstruct a row from a bottleneck; or `"masked"`, which predicts
            each feature from all the others, and has its own loss.
        decoder_size: The dense decoder's hidden width. With 0, the decoder is tanh and one linear layer.
        loss: `"mse"`, `"likelihood"` (Gaussian, with a predicted variance) or `"wiener"`.
        min_variance: The lower bound on the predicted variance.
        categories: The category count of each feature, or 0 for a numeric feature. None if all are numeric.
        output_levels: The number of levels between 0 and 1 over which the masked decoder predicts a numeric feature.
        cell_size: The width of the masked decoder's state for one feature.
        input_noise: The standard deviation of the noise on numeric features in training.
        wrong_number_share: The fraction of numeric training values that the masked decoder may treat as outliers.
        wrong_category_share: The same fraction for categorical values.
    """

    model_type = "wiener-autoencoder"
    auto_classes: ClassVar[dict[str, str]] = {
        "AutoConfig": "modeling_wiener_autoencoder.AutoencoderConfig",
        "AutoModel": "modeling_wiener_autoencoder.TransformerAutoencoder",
    }
    keys_to_ignore_at_inference: ClassVar[list[str]] = [
        "variance",
        "latent",
        "encoding",
        "surprise",
        "log_ratio",
        "excess",
    ]

    num_features: int = 64
    image_shape: tuple[int, ...] | None = None
    patch_size: int | None = None
    num_tokens: int = 4
    levels: int | None = None
    hidden_size: int = 64
    num_hidden_layers: int = 1
    num_attention_heads: int = 4
    intermediate_size: int = 128
    dropout: float = 0.0
    attention: str = "wiener"
    norm_first: bool = True
    latent_size: int = 32
    decoder: str = "dense"
    decoder_size: int = 256
    loss: str = "mse"
    min_variance: float = 0.003
    categories: list[int] | None = None
    output_levels: int = 9
    cell_size: int = 16
    input_noise: float = 0.0
    wrong_number_share: float = 0.0
    wrong_category_share: float = 0.0
    wiener_format: int = FORMAT_VERSION

    def check_settings(self) -> None:
        """Validate the fields, and derive `num_features` from `image_shape`."""
        check_format(self.wiener_format, FORMAT_VERSION, "autoencoder")
        check_choice("attention", self.attention, ("wiener", "dot"))
        check_choice("decoder", self.decoder, ("dense", "transformer", "masked"))
        check_choice("loss", self.loss, ("mse", "likelihood", "wiener"))
        if self.image_shape is not None:
            self.image_shape = check_image_shape(self.image_shape)
            self.num_features = math.prod(self.image_shape)
        for name in POSITIVE_SIZE_FIELDS:
            check_count(name, getattr(self, name))
        check_count("num_hidden_layers", self.num_hidden_layers, at_least=0)
        check_count("output_levels", self.output_levels, at_least=2)
        if self.categories is not None and len(self.categories) != self.num_features:
            raise ValueError(f"`categories` must have one count for each of the {self.num_features} features.")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"`num_attention_heads` must divide `hidden_size`, which is {self.hidden_size}.")

    @property
    def patch_side(self) -> int:
        """`patch_size`, or its default for `image_shape`."""
        return self.patch_size or max(4, math.ceil(max(self.image_shape or (0,)) / 4))

    @classmethod
    def classic(cls, **overrides: Any) -> Self:
        """Build the config of James McCaffrey's model for the UCI digits, with positions indexed by pixel.

        The model expects each pixel as its level divided by 16.

        Args:
            **overrides: Fields that replace the preset values.

        Returns:
            The config.
        """
        settings = {
            "image_shape": (8, 8),
            "levels": 17,
            "hidden_size": 4,
            "num_hidden_layers": 6,
            "num_attention_heads": 2,
            "intermediate_size": 100,
            "dropout": 0.1,
            "attention": "dot",
            "norm_first": False,
            "latent_size": 128,
            "decoder_size": 0,
        }
        return cls(**settings | overrides)


def check_image_shape(shape: Any) -> tuple[int, ...]:
    """Raise `ValueError` unless `shape` is a pair of positive integers.

    Args:
        shape: The value of `image_shape` to validate.

    Returns:
        `(height, width)` as a tuple of ints.
    """
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ValueError(f"`image_shape` must be (height, width); got {shape!r}.")
    for side in shape:
        check_count("image_shape", side)
    return tuple(map(int, shape))
