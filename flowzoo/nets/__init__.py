"""Networks: `net(x, t, **condition)` returns a tensor of the shape of `x`."""
