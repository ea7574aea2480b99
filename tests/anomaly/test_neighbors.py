import pytest
import torch
from torch.testing import assert_close

from wiener_bert.anomaly.neighbors import NeighborIndex, compute_local_mahalanobis


@pytest.mark.parametrize("count", [30, 3001])
def test_neighbors_equal_full_sort_over_present_values(count):
    references, queries = torch.randn(count, 4), torch.randn(5, 4)
    queries[1, 2] = torch.nan
    expected = (queries[:, None] - references).nan_to_num().norm(dim=2).topk(20, largest=False)
    indices, offsets = NeighborIndex(references).find_nearest(queries, 20)
    assert_close((offsets.norm(dim=2), indices), tuple(expected), atol=1e-4, rtol=0)
    assert_close(NeighborIndex(references).compute_distances(queries, 20), expected.values, atol=1e-4, rtol=0)


def test_only_one_identical_point_is_skipped():
    references = torch.tensor([[0.0], [5.0], [5.0], [7.0]])
    assert NeighborIndex(references).find_nearest(references[:2], 2)[1].abs().flatten(1).tolist() == [[5, 5], [0, 2]]


@pytest.mark.parametrize("width", [3, 30])
def test_local_mahalanobis_equals_definition(width):
    offsets = torch.randn(10, width)
    precision = (offsets.T.cov(correction=0) + 0.1 * torch.eye(width)).inverse()
    expected = (offsets.mean(0) @ precision @ offsets.mean(0)).sqrt()
    assert_close(compute_local_mahalanobis(offsets[None], 0.1)[0], expected, atol=1e-4, rtol=1e-4)
