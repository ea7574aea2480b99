"""Wiener attention for Transformers models, and anomaly detection with a Transformer autoencoder."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, AutoModel

from .attention.module import WienerSelfAttention
from .conversion.converting import convert_bert
from .conversion.reverting import revert_model
from .factory import make_bert_model, make_bert_tokenizer, make_model
from .metric.loss import WienerLoss
from .metric.similarity import WienerSimilarityMetric
from .models import registry
from .models.auto import register_auto_classes, register_family
from .models.autoencoder.configuration import AutoencoderConfig
from .models.autoencoder.modeling import TransformerAutoencoder
from .models.families import FAMILIES

if TYPE_CHECKING:
    from .anomaly.detector import AnomalyDetector
    from .plots import plot_attention_pair, plot_filter, plot_head
    from .text.metric_modules import load_metric, make_compute_metrics
    from .training.trainer import WienerTrainer

__version__ = "0.3.0"

# These names are imported lazily, because they need scikit-learn, pandas, evaluate, Trainer or matplotlib.
_LAZY_MODULES = {
    "AnomalyDetector": ".anomaly.detector",
    "WienerTrainer": ".training.trainer",
    "load_metric": ".text.metric_modules",
    "make_compute_metrics": ".text.metric_modules",
    "plot_attention_pair": ".plots",
    "plot_filter": ".plots",
    "plot_head": ".plots",
}

__all__ = [
    "AnomalyDetector",
    "AutoencoderConfig",
    "TransformerAutoencoder",
    "WienerLoss",
    "WienerSelfAttention",
    "WienerSimilarityMetric",
    "WienerTrainer",
    "convert_bert",
    "load_metric",
    "make_bert_model",
    "make_bert_tokenizer",
    "make_compute_metrics",
    "make_model",
    "plot_attention_pair",
    "plot_filter",
    "plot_head",
    "register_family",
    "revert_model",
]
__all__ += ["WienerBertConfig", *registry.get_wiener_classes(FAMILIES["bert"])]


def __getattr__(name: str) -> Any:
    """Resolve the lazy exports and each family's classes, such as `WienerBertModel` and `WienerGPT2Config`."""
    if name in _LAZY_MODULES:
        return getattr(import_module(_LAZY_MODULES[name], __name__), name)
    if name.startswith("Wiener"):
        return getattr(registry, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


register_auto_classes()
AutoConfig.register(AutoencoderConfig.model_type, AutoencoderConfig)
AutoModel.register(AutoencoderConfig, TransformerAutoencoder)
