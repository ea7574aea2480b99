"""Pretrained models that embed a text or a photograph as a unit vector."""

import logging
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm
from transformers import AutoModel, PreTrainedModel

# In Transformers 5.15, the top-level name requires torchvision, although the class does not.
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import cached_file

from ..loading import load_tokenizer, wrap_loading_errors
from ..models.families import get_max_sequence_length
from ..models.sentence_head import SentenceHead
from ..saving.atomic import StrPath
from ..saving.pooling import copy_pooling
from ..training.isolation import isolate_random_state
from ..utils.tensors import select_device
from .images import open_image
from .prototypes import compute_heat_map, fit_prototypes

logger = logging.getLogger(__name__)

MAX_TOKENS, MAX_CHARACTERS, BATCH_TOKENS = 256, 4000, 2048
PHOTO_SIDE, MAX_PROTOTYPE_IMAGES, MAX_CACHE_SIZE = 224, 384, 2**16

_cache: ContextVar[dict[Hashable, Any] | None] = ContextVar("cache", default=None)


@contextmanager
def cache_embeddings() -> Iterator[None]:
    """Cache embeddings within the context. The cache is discarded on exit, because files can change."""
    token = _cache.set({} if _cache.get() is None else _cache.get())
    try:
        yield
    finally:
        _cache.reset(token)


@dataclass
class Encoder(ABC):
    """A pretrained embedding model. `revision` is its Hub commit, and `checksum` detects modified weights."""

    name: str
    revision: str | None = None
    checksum: float | None = None

    default_name: ClassVar[str]
    input_kind: ClassVar[str]
    tower_name: ClassVar[str]  # The attribute name of this modality's submodel in a multimodal model such as CLIP.

    @classmethod
    def from_name(cls, name: StrPath | None) -> Self:
        name = str(name or cls.default_name)
        if Path(name).is_dir():
            return cls(str(Path(name).resolve()))
        with wrap_loading_errors(name):
            cls._log_download(name, None)
            return cls(name, Path(cached_file(name, "config.json")).parent.name)

    @classmethod
    def _log_download(cls, name: str, revision: str | None) -> None:
        if not isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str):
            logger.warning("Downloading %s from the Hugging Face Hub, to embed %s.", name, cls.input_kind)

    @cached_property
    def model(self) -> PreTrainedModel:
        if self.revision:
            self._log_download(self.name, self.revision)
        elif not Path(self.name).is_dir():
            raise FileNotFoundError(f"The detector's encoder was in {self.name}, which no longer exists.")
        with wrap_loading_errors(self.name), isolate_random_state():
            model = AutoModel.from_pretrained(
                self.name, revision=self.revision, dtype=torch.float32, trust_remote_code=False
            )
        model = getattr(model, self.tower_name, model.get_encoder() if hasattr(model, "decoder") else model)
        if (model.main_input_name == "pixel_values") != (self.input_kind == "images"):
            raise ValueError(f"The encoder {self.name} is not a model for {self.input_kind}.")
        # The pooler is not used, and is random if the checkpoint has none.
        weights = [weight for name, weight in model.named_parameters() if "pooler" not in name]
        checksum = sum(float(weight.detach().abs().sum(dtype=torch.float64)) for weight in weights)
        if self.checksum is not None and not math.isclose(checksum, self.checksum, rel_tol=1e-9):
            raise ValueError(f"The encoder {self.name} has changed since this detector was fitted. Fit it again.")
        self.checksum = checksum
        return model.eval().to(select_device())

    @property
    def heat_map_size(self) -> int:
        """The count of values that follow the unit vector in each result of `embed_inputs`."""
        return 0

    def _get_cache_key(self, item: Any) -> Hashable:
        return self._cache_token, item if isinstance(item, str | Path) else id(item)

    @cached_property
    def _cache_token(self) -> object:
        return object()

    @abstractmethod
    def fit(self, items: list[Any]) -> None:
        """Fit the encoder's remaining fields on a sample of the training `items`."""

    @abstractmethod
    def _iter_embeddings(self, items: list[Any]) -> Iterator[tuple[Any, Tensor | str]]:
        """Yield each item with its embedding or error message, in any order."""

    @torch.no_grad()
    def embed_inputs(self, items: Sequence[Any]) -> list[Tensor | str]:
        """Return each item's embedding, or an error message if it is unreadable."""
        results: dict[Hashable, Any] = {}
        cache = results if (shared := _cache.get()) is None else shared
        new_items = list({key: item for item in items if (key := self._get_cache_key(item)) not in cache}.values())
        options = {"desc": f"Embedding {self.input_kind}", "disable": None, "delay": 1, "leave": False}
        for item, result in (
            tqdm(self._iter_embeddings(new_items), total=len(new_items), **options) if new_items else ()
        ):
            # Storing `item` prevents the reuse of its `id`, which is part of the cache key.
            (cache if len(cache) < MAX_CACHE_SIZE else results)[self._get_cache_key(item)] = result, item
        return [(results.get(key) or cache[key])[0] for key in map(self._get_cache_key, items)]


@dataclass
class TextEncoder(Encoder):
    uses_pooling: bool = False  # Whether the model's sentence-transformers modules replace mean pooling.

    default_name = "sentence-transformers/all-MiniLM-L6-v2"
    input_kind, tower_name = "texts", "text_model"

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.name, revision=self.revision, trust_remote_code=False)

    @cached_property
    def _head(self) -> SentenceHead | None:
        with tempfile.TemporaryDirectory() as directory:
            copy_pooling(self.name, Path(directory), self.revision)
            if Path(directory, "modules.json").exists():
                try:
                    return SentenceHead(Path(directory))
                except NotImplementedError as error:
                    raise ValueError(f"The encoder {self.name} pools with {error}, which is not supported.") from error
        if self.uses_pooling:
            raise ValueError(f"The encoder {self.name} lacks the pooling files that this detector was fitted with.")
        return None

    def fit(self, items: list[Any]) -> None:
        self.uses_pooling = self._head is not None

    def _iter_embeddings(self, items: list[str]) -> Iterator[tuple[str, Tensor | str]]:
        """Yield each text with its embedding. Batches contain texts of equal token count, to avoid padding."""
        max_length, head = min(MAX_TOKENS, get_max_sequence_length(self.model.config)), self.uses_pooling and self._head
        tokens = self.tokenizer([text[:MAX_CHARACTERS] for text in items], truncation=True, max_length=max_length)
        by_length = sorted(zip(items, tokens["input_ids"], strict=True), key=lambda pair: len(pair[1]))
        for length, group in groupby(by_length, lambda pair: len(pair[1])):
            texts, ids = zip(*group, strict=True)
            batches = torch.tensor(ids, device=self.model.device).split(BATCH_TOKENS // length)
            states = (self.model(batch).last_hidden_state.cpu() for batch in batches)
            pooled = [head(x, torch.ones(x.shape[:2])) if head else x.mean(1) for x in states]
            yield from zip(texts, functional.normalize(torch.cat(pooled)), strict=True)


@dataclass
class PhotoEncoder(Encoder):
    prototypes: Tensor | None = None  # The centroids of normal patches, from `fit_prototypes`. None in format 2.
    patch_count: int = 0

    default_name = "facebook/dinov2-small"
    input_kind, tower_name = "images", "vision_model"

    @cached_property
    def processor(self) -> Any:
        with wrap_loading_errors(self.name):
            return AutoImageProcessor.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)

    @property
    def heat_map_size(self) -> int:
        return self.patch_count

    @torch.no_grad()
    def compute_features(self, image: Image.Image) -> tuple[Tensor, Tensor]:
        """Return the embedding, from the class token and the mean patch, and the patches `(patches, width)`."""
        config, options = self.model.config, {}
        side = min(getattr(config, "image_size", PHOTO_SIDE), (self.processor.crop_size or {}).get("height") or 2**16)
        # The processor's crop would remove defects near an edge.
        square = image.resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3)
        pixels = self.processor(square, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
        if hasattr(config, "mask_ratio"):  # A masked autoencoder would drop and shuffle patches at random.
            config.mask_ratio = 0.0
            options["noise"] = torch.arange((side // config.patch_size) ** 2, device=self.model.device)[None].float()
        states = self.model(pixels.to(self.model.device), **options).last_hidden_state[0].cpu()
        # A convolutional network has no class token.
        patches = states.flatten(1).T if states.ndim == 3 else states[-(math.isqrt(len(states)) ** 2) :]
        class_token = patches[:0] if states.ndim == 3 else states[: -len(patches)][:1]
        embedding = functional.normalize(torch.cat([class_token, patches.mean(0)[None]])).flatten()
        return functional.normalize(embedding, dim=0), functional.normalize(patches).half()

    def _iter_features(self, items: list[Any]) -> Iterator[tuple[Any, tuple[Tensor, Tensor] | str]]:
        for item in items:
            image = open_image(item, PHOTO_SIDE)
            yield item, image if isinstance(image, str) else self.compute_features(image)

    def _append_heat_map(self, embedding: Tensor, patches: Tensor) -> Tensor:
        return (
            embedding if self.prototypes is None else torch.cat([embedding, compute_heat_map(patches, self.prototypes)])
        )

    def fit(self, items: list[Any]) -> None:
        sample = (
            [items[index * len(items) // MAX_PROTOTYPE_IMAGES] for index in range(MAX_PROTOTYPE_IMAGES)]
            if len(items) > MAX_PROTOTYPE_IMAGES
            else items
        )
        results = [(item, each) for item, each in self._iter_features(sample) if not isinstance(each, str)]
        if results:
            patches = [features[1] for _, features in results]
            self.prototypes, self.patch_count = fit_prototypes(patches), len(patches[0])
        if (cache := _cache.get()) is not None:
            cache.update({self._get_cache_key(item): (self._append_heat_map(*each), item) for item, each in results})

    def _iter_embeddings(self, items: list[Any]) -> Iterator[tuple[Any, Tensor | str]]:
        for item, result in self._iter_features(items):
            yield item, result if isinstance(result, str) else self._append_heat_map(*result)
