import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from flowzoo import FlowzooError, Pixels, Space
from flowzoo.codecs.arrays import StandardizingCodec


@given(arrays(np.uint8, array_shapes(min_dims=4, max_dims=4, max_side=4)))
def test_pixels_round_trip(images):
    codec = Pixels(())
    assert np.array_equal(codec.decode(codec.encode(images)), images)


def test_pixel_decoding_clamps_out_of_range_values():
    assert Pixels(()).decode(torch.tensor([-3.0, 1.01, 9.0]).view(1, 1, 1, 3)).ravel().tolist() == [0, 255, 255]


@given(
    arrays(np.float64, array_shapes(min_dims=2, max_dims=3), elements=st.integers(-1000, 1000)),
    st.sampled_from([1e-9, 1.0, 1e9]),
    st.sampled_from([0.0, 1e8]),
)
def test_arrays_round_trip_at_any_scale_and_offset(steps, unit, offset):
    values = (steps + offset) * unit
    codec = StandardizingCodec.fit(np.array_split(values, min(2, len(values))))
    np.testing.assert_allclose(codec.scale, steps.std(0) * unit, rtol=1e-6, atol=1e-6 * unit)
    np.testing.assert_allclose(codec.decode(codec.encode(values)), values, rtol=0, atol=1e-3 * unit)


def test_array_decoding_does_not_clamp_and_restores_constants_exactly():
    codec = StandardizingCodec.fit([np.array([[0.0, 0.1], [2.0, 0.1]])])
    assert codec.decode(torch.tensor([[50.0, 50.0]])).tolist() == [[51.0, 0.1]]


def test_sampled_labels_match_training_frequencies():
    space = Space(Pixels((1, 1, 1)), ("a", "empty", "c"), (10, 0, 30))
    assert space.transform_uniform_to_labels((torch.arange(400) + 0.5) / 400).bincount().tolist() == [100, 0, 300]


@pytest.mark.parametrize(("mean", "scale", "expected"), [(1, 1, True), (9, 1, False), (0, 0.05, False)])
def test_array_codec_is_compatible_only_with_data_of_similar_range(mean, scale, expected):
    fitted = StandardizingCodec(torch.tensor([mean]), torch.tensor([scale]))
    assert StandardizingCodec.build_identity((1,)).is_compatible_with(fitted) is expected


def test_clamp_applies_only_to_codec_with_value_range():
    x = torch.tensor([-3.0, 0.5, 2.0])
    assert Pixels(()).clamp_to_range(x).tolist() == [-1, 0.5, 1] and StandardizingCodec.build_identity(
        (3,)
    ).clamp_to_range(x).equal(x)


def test_require_codec_reports_expected_and_actual_codec():
    space = Space(StandardizingCodec.build_identity((2,)))
    assert space.require_codec(StandardizingCodec) is space.codec
    with pytest.raises(FlowzooError, match="Export requires the 'pixels' codec, got 'standardised'"):
        space.require_codec(Pixels, "Export")
