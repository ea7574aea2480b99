"""Compare the metric with outputs of the published `wiener_attention` package (Dănilă, 2024).

The file is a JSON list of `{recon, target, cases: [{options, half_norm}]}`.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

from wiener_bert import WienerSimilarityMetric

TOLERANCE = 1e-7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("values", type=Path)
    errors = []
    for group in json.loads(parser.parse_args().values.read_text()):
        recon, target = (torch.tensor(group[name], dtype=torch.float64) for name in ("recon", "target"))
        for case in group["cases"]:
            metric = WienerSimilarityMetric(**case["options"], reduction="none", squared=False)
            expected = torch.tensor(case["half_norm"], dtype=torch.float64)
            errors.append((metric(recon, target) - expected).abs().max())
    max_error = torch.stack(errors).max().item()
    print(f"{len(errors)} cases, largest error {max_error:.1e}")
    sys.exit(0 if max_error <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
