"""Network output parameterizations and their conversion to a velocity."""

from typing import Literal

from torch import Tensor

from flowzoo.flow.paths import Path, expand_dims_like

Prediction = Literal["velocity", "data", "noise", "v"]  # Imported diffusion models use the last two.


def convert_to_velocity(output: Tensor, prediction: Prediction, path: Path, x: Tensor, t: Tensor) -> Tensor:
    """Convert the network `output` at `x` and `t` to a velocity.

    "data" is x1. "noise" is x0, and requires t > 0. "v" is (b·x0 − a·x1) / √(a² + b²) (arXiv 2202.00512).
    """
    if prediction == "velocity":
        return output
    if prediction == "data":
        return path.convert_x1_to_velocity(x, output, t)
    a, b, da, db = path.compute_coefficients(expand_dims_like(t, x))
    if prediction == "noise":
        return da * output + db * (x - a * output) / b
    std = path.compute_marginal_std(expand_dims_like(t, x))
    return (da * (a * x / std + b * output) + db * (b * x / std - a * output)) / std
