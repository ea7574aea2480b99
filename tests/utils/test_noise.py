import pytest
import torch

from wiener_bert.attention.tiled import compute_tiled_attention
from wiener_bert.utils.noise import add_noise, dropout


@pytest.mark.parametrize("length", [64, 736], ids=["batched tiles", "one head per tile"])
def test_attention_dropout_is_unbiased_and_independent(length):
    # Under uniform attention to one-hot values, the output is the scaled mask itself.
    zeros, values = torch.zeros(4, 4, length, 2), torch.eye(length).expand(4, 4, -1, -1)
    first, second = (compute_tiled_attention(zeros, zeros, values, None, 0.1) * length for _ in range(2))
    tolerance = 5 / first.numel() ** 0.5
    assert abs((first == 0).float().mean() - 0.1) < 0.3 * tolerance
    assert abs(first.mean() - 1) < 0.34 * tolerance
    for other in (second, *(first.roll(1, axis) for axis in range(4))):
        assert abs(torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1]) < tolerance


@pytest.mark.parametrize("dropout_p", [0.001, 0.5, 1.0])
def test_dropout_zeroes_expected_fraction_and_preserves_mean(dropout_p):
    output = dropout(torch.ones(10**6), dropout_p)
    assert (output == 0).float().mean() == pytest.approx(dropout_p, rel=0.1)
    assert output.mean().item() == pytest.approx(float(dropout_p < 1), abs=0.005)


def test_noise_is_uniform_zero_mean_and_uses_global_seed():
    def draw_noise():
        torch.manual_seed(1)
        return add_noise(torch.zeros(500, 400).T, 2.0)

    noise = draw_noise()
    assert torch.equal(noise, draw_noise())
    assert noise.abs().max() < 1
    assert (noise.mean(), noise.var()) == pytest.approx((0, 1 / 3), abs=0.005)
