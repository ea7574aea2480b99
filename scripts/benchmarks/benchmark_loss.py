"""Train a small convolutional network to restore CIFAR-10 images (Krizhevsky, 2009) with each of three losses."""

import argparse

import datasets
import numpy as np
import torch
from benchmarking import format_mean_and_range, print_header, print_row
from skimage.metrics import structural_similarity
from torch import nn
from torch.nn import functional

from wiener_bert import WienerLoss

IMAGE_COUNT, TEST_COUNT = 3000, 500
STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 1000, 8, 3e-3
LOSSES = {"`MSELoss()`": nn.MSELoss, "`L1Loss()`": nn.L1Loss, "`WienerLoss()`": WienerLoss}


def load_images(directory: str | None) -> torch.Tensor:
    """Return shuffled images `(IMAGE_COUNT, 3, 32, 32)` with values from 0 to 1."""
    if directory:
        images = np.load(f"{directory}/pictures/cifar10.npz")["images"]
    else:
        images = np.stack(datasets.load_dataset("uoft-cs/cifar10", split=f"test[:{IMAGE_COUNT}]")["img"])
    return torch.from_numpy(np.random.default_rng(0).permutation(images)).permute(0, 3, 1, 2) / 255


def add_noise(images: torch.Tensor) -> torch.Tensor:
    return images + 0.1 * torch.randn_like(images)


def apply_blur(images: torch.Tensor) -> torch.Tensor:
    """Apply a Gaussian blur with a standard deviation of 1 pixel, and add noise of 0.01."""
    weights = (-(torch.arange(-3.0, 4) ** 2) / 2).softmax(0)
    kernel = torch.outer(weights, weights).expand(3, 1, -1, -1)
    blurred = functional.conv2d(functional.pad(images, (3, 3, 3, 3), "reflect"), kernel, groups=3)
    return blurred + 0.01 * torch.randn_like(images)


def train_restorer(degrade, loss_function: nn.Module, images: torch.Tensor) -> nn.Module:
    """Return a network that predicts the correction to a degraded image."""
    layers = nn.Conv2d(3, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 24, 3, padding=1), nn.ReLU()
    network = nn.Sequential(*layers, nn.Conv2d(24, 3, 3, padding=1))
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    for _ in range(STEP_COUNT):
        clean = images[torch.randint(len(images), (BATCH_SIZE,))]
        degraded = degrade(clean)
        optimizer.zero_grad()
        loss_function(degraded + network(degraded), clean).backward()
        optimizer.step()
        schedule.step()
    return network.requires_grad_(False)


def compute_scores(restored: torch.Tensor, clean: torch.Tensor) -> tuple[float, float]:
    """Return the mean PSNR in dB, and the mean SSIM."""
    psnr = -10 * (restored - clean).square().mean((1, 2, 3)).log10().mean().item()
    pairs = zip(restored.numpy(), clean.numpy(), strict=True)
    return psnr, np.mean([structural_similarity(*pair, data_range=1, channel_axis=0) for pair in pairs]).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a directory with pictures/cifar10.npz (default: the Hub)")
    test_images, train_images = load_images(parser.parse_args().data).tensor_split([TEST_COUNT])
    print_header("Task", "Loss", "PSNR, dB", "SSIM")
    for task, degrade in {"Denoising": add_noise, "Deblurring": apply_blur}.items():
        torch.manual_seed(0)
        degraded = degrade(test_images)
        print_row(task, "The input", *("{:.2f} {:.3f}".format(*compute_scores(degraded, test_images)).split()))
        for name, loss_class in LOSSES.items():
            scores = []
            for seed in range(3):
                torch.manual_seed(seed)
                network = train_restorer(degrade, loss_class(), train_images)
                scores.append(compute_scores(degraded + network(degraded), test_images))
            psnr, ssim = zip(*scores, strict=True)
            print_row(task, name, format_mean_and_range(psnr, 2), format_mean_and_range(ssim))


if __name__ == "__main__":
    main()
