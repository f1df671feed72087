import pytest
import torch

from flowzoo.flow.divergence import compute_log_density
from flowzoo.generators.velocity_field import VelocityField
from tests.support.oracles import GaussianMixture, build_two_gaussians


@pytest.mark.parametrize("path", ["straight", "cosine"])
@pytest.mark.parametrize("prediction", ["velocity", "data"])
def test_log_density_matches_closed_form(path, prediction):
    mixture = build_two_gaussians(path=path, prediction=prediction)
    x = torch.randn(32, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * torch.tensor([1.5, 0.4])
    with torch.inference_mode():
        actual = compute_log_density(VelocityField(mixture, path, prediction), x, {}, "dopri5", 1)
    torch.testing.assert_close(actual, mixture.compute_log_density(x), atol=0.01, rtol=0.002)


def test_hutchinson_estimate_is_unbiased():
    mixture = GaussianMixture([0.5, 0.5], [[-1.0, -1.0], [1.0, 1.0]], 0.5)
    x, signs = torch.tensor([[0.2, -0.1]]).double(), torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]).double()
    estimates = compute_log_density(VelocityField(mixture), x.expand(4, 2), {}, "midpoint", 100, signs)
    assert estimates.std() > 0.1
    assert float(estimates.mean()) == pytest.approx(float(mixture.compute_log_density(x)), abs=0.01)
