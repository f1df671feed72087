"""The EMA of the weights."""

from torch import nn

from flowzoo.training.ema import EMA, create_frozen_copy


def test_ema_warmup_discards_initial_weights_and_shares_frozen_parameters():
    source = nn.Linear(1, 1)
    source.bias.requires_grad_(False)
    nn.init.zeros_(source.weight)
    ema_module = create_frozen_copy(source)
    nn.init.ones_(source.weight)
    ema = EMA(ema_module, source, 0.9999)
    for step in range(20):
        ema.update_weights(ema.compute_weight(step))
    assert ema_module.weight.item() > 0.999 and ema_module.bias is source.bias
