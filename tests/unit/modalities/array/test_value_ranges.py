"""No-data markers and extreme values in arrays."""

import numpy as np
import pytest

from flowzoo import FlowzooError, TensorData


@pytest.mark.parametrize(
    "marker", [np.finfo(np.float64).min, np.finfo(np.float32).min, 9.96921e36, 1e160, 1e20, 1e13, -9999, -32768]
)
def test_no_data_marker_error_names_value_and_index(marker):
    values = np.random.default_rng(0).normal(size=(200, 3))
    values[:20, 1] = marker
    with pytest.raises(FlowzooError, match=r"at index \[1\]") as error_info:
        _ = TensorData(values).splits
    assert f"{marker:.10g}" in str(error_info.value)


def test_valid_values_of_extreme_scale_are_accepted(capsys):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=2000)
    columns = [(normal * 20_000).clip(-32768, 32767), normal * 1e30, normal * 1e-30, 1.7e18 + normal * 1e9]
    columns += [np.exp(3 * normal), (normal > 2) * 9999, rng.standard_cauchy(2000), normal * 0]
    assert len(TensorData(np.stack(columns, 1)).train_dataset) == 1800 and not capsys.readouterr().err
    with pytest.raises(FlowzooError, match="too small"):
        _ = TensorData(normal * 1e-170).splits


def test_pulses_with_tiny_tails_and_sharp_probabilities_are_accepted():
    rng = np.random.default_rng(0)
    pulses = np.exp(-20 * (np.linspace(0, 6, 128) - rng.random((100, 1))) ** 2)
    weights = np.exp(30 * rng.normal(size=(20, 100)))
    for values in (pulses, weights / weights.sum(1, keepdims=True)):
        data = TensorData(values, holdout=0)
        np.testing.assert_allclose(data.space.codec.decode(data.encoded_examples), values, atol=1e-5)
