"""Prototypes of the normal image patches, and each patch's distance to them."""

import torch
from torch import Tensor
from torch.nn import functional

# The result of k-means varies with its initialization, so distances are averaged over several codebooks.
CODEBOOK_COUNT, PROTOTYPE_COUNT, ITERATION_COUNT, MAX_PATCHES = 8, 128, 6, 16_384
# A cluster in less than MIN_SUPPORT_FRACTION of the images is dropped, because it may be a recurring defect.
MIN_SUPPORT_FRACTION = 0.04


def _fit_codebook(images: list[Tensor], generator: torch.Generator) -> Tensor:
    """Return the centroids of spherical k-means, with zeros in place of those that have too little support."""
    sample_size = max(MAX_PATCHES // len(images), 1)
    samples = [image[torch.randperm(len(image), generator=generator, device="cpu")[:sample_size]] for image in images]
    patches = torch.cat(samples).float()
    centroids = patches[torch.randperm(len(patches), generator=generator, device="cpu")[:PROTOTYPE_COUNT]]
    for _ in range(ITERATION_COUNT):
        clusters = (patches @ centroids.T).argmax(1)
        centroids = functional.normalize(torch.zeros_like(centroids).index_add_(0, clusters, patches))
    support = torch.zeros(len(images), len(centroids)).scatter_(1, clusters.view(len(images), -1), 1.0).sum(0)
    return centroids * (support >= min(max(MIN_SUPPORT_FRACTION * len(images), 2), float(support.max())))[:, None]


def fit_prototypes(images: list[Tensor]) -> Tensor:
    """Return `(codebooks, prototypes, width)` from the unit vectors `(patches, width)` of each of `images`."""
    generator = torch.Generator().manual_seed(0)
    return torch.stack([_fit_codebook(images, generator) for _ in range(CODEBOOK_COUNT)])


def compute_heat_map(patches: Tensor, prototypes: Tensor) -> Tensor:
    """Return each patch's cosine distance from the nearest prototype, averaged over the codebooks."""
    return 1 - (patches.float() @ prototypes.mT).amax(2).mean(0)
