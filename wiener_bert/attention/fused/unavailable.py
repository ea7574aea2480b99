"""Replaces `dispatch.py` in a checkpoint's code, which runs the PyTorch path on every device."""

from typing import Any

import torch

can_use_fused_attention: Any = None
compute_fused_attention: Any = None


def has_fused_kernels(device: torch.device) -> bool:
    return False
