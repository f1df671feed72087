"""Optimizers, schedulers, clipping and accumulation in a user's Trainer, compared with plain torch loops."""

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from pandas import read_csv
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

import flowzoo
from flowzoo import FlowzooError, Train
from tests.support.lightning_trainer import (
    POINTS,
    ManualRegression,
    PointNet,
    Regression,
    build_loader,
    build_teacher,
    build_trainer,
    compute_regression_loss,
    copy_weights,
)

parametrize_modes = pytest.mark.parametrize("base", [Regression, ManualRegression], ids=["automatic", "manual"])


def create_sgd_class(base):
    """Return a subclass of `base` with SGD, whose update is proportional to the gradient, unlike Adam's."""

    class WithSGD(base):
        def configure_optimizers(self):
            return torch.optim.SGD(self.generator.parameters(), lr=0.05)

    return WithSGD


def run_sgd_loop(batches, clip_gradients=None):
    net = PointNet()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    for x in batches:
        optimizer.zero_grad()
        compute_regression_loss(net, x).mean().backward()
        if clip_gradients:
            clip_gradients(net.parameters())
        optimizer.step()
    return net.state_dict()


@parametrize_modes
@pytest.mark.parametrize("micro_batch", [None, 5])
def test_default_optimization_matches_torch_loop(base, micro_batch):
    train = Train(optimizer="adamw", lr=0.01, warmup=2, decay=0.5, ema=0.3, clip=0.5, micro_batch=micro_batch)
    method = base(PointNet(), train=train)
    build_trainer(max_epochs=5).fit(method, build_loader())

    net, ema = PointNet(), copy_weights(PointNet())
    optimizer = torch.optim.AdamW(net.parameters(), betas=(0.9, 0.99), weight_decay=0)
    for step, x in enumerate(5 * list(build_loader())):
        optimizer.param_groups[0]["lr"] = 0.01 * min((step + 1) / 2, 1, (20 - step) / 10)
        optimizer.zero_grad()
        compute_regression_loss(net, x).mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        decay = min(0.3, (1 + step) / (10 + step))
        ema = {name: decay * ema[name] + (1 - decay) * weight for name, weight in net.state_dict().items()}
    assert method.automatic_optimization == (base is Regression)
    torch.testing.assert_close(method.generator.net.state_dict(), net.state_dict())
    torch.testing.assert_close(method.ema.net.state_dict(), ema)


@parametrize_modes
@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_subclass_optimizer_keeps_its_learning_rate_and_scheduler(base, interval):
    class WithAdam(base):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.generator.parameters(), lr=1e-5)
            return [optimizer], [{"scheduler": StepLR(optimizer, 1, gamma=0.5), "interval": interval}]

    method = WithAdam(PointNet(), train=Train(clip=None))
    build_trainer(max_epochs=2).fit(method, build_loader())
    net = PointNet()
    optimizer = torch.optim.Adam(net.parameters())
    for step, x in enumerate(2 * list(build_loader())):
        optimizer.param_groups[0]["lr"] = 1e-5 * 0.5 ** (step if interval == "step" else step // 4)
        optimizer.zero_grad()
        compute_regression_loss(net, x).mean().backward()
        optimizer.step()
    torch.testing.assert_close(method.generator.net.state_dict(), net.state_dict(), atol=1e-7, rtol=0)
    assert method.history[-1]["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])


def test_plateau_scheduler_monitors_validation_loss():
    class WithPlateau(Regression):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.generator.parameters(), lr=1e-7)
            scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.1, eps=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}

    trainer = build_trainer(max_epochs=3)
    trainer.fit(WithPlateau(PointNet()), build_loader(), build_loader())
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-7 / 4)


def test_learning_rate_monitor_logs_the_schedule():
    method, logger = flowzoo.FlowMatching(PointNet(), train=Train(lr=0.1, warmup=2)), CSVLogger("logs")
    trainer = build_trainer(max_steps=20, callbacks=[LearningRateMonitor()], logger=logger, log_every_n_steps=1)
    trainer.fit(method, build_loader())
    logged = read_csv(f"{logger.log_dir}/metrics.csv")["lr-MuonAdamW/pg1"].dropna()
    assert list(logged) == pytest.approx([0.1 * min((step + 1) / 2, 1, (20 - step) / 10) for step in range(20)])


def test_extra_parameters_are_updated():
    class WithExtraParameters(Regression):
        def __init__(self, net, **options):
            super().__init__(net, **options)
            self.offset, self.head = nn.Parameter(torch.zeros(())), nn.Linear(1, 1, bias=False)
            nn.init.zeros_(self.head.weight)

        def compute_loss(self, batch, rng):
            return super().compute_loss(batch, rng) - self.offset + self.head.weight[0]

    method = WithExtraParameters(PointNet(), train=Train(lr=0.01, warmup=0, decay=0, clip=None))
    build_trainer(max_steps=3).fit(method, build_loader())
    # With a constant gradient, Adam moves a parameter by the learning rate in each step.
    assert (method.offset.item(), method.head.weight.item()) == pytest.approx((0.03, -0.03))


def test_extra_parameters_of_alternating_method_join_the_first_optimizer():
    class WithOffset(flowzoo.Distillation):
        def compute_generator_loss(self, *inputs):
            return super().compute_generator_loss(*inputs) - self.offset

    method = WithOffset(build_teacher(), warm_start=0, train=Train(lr=0.01, warmup=0, decay=0, clip=None))
    method.offset = nn.Parameter(torch.zeros(()))
    build_trainer(max_steps=3).fit(method, flowzoo.StepData(8))
    assert method.offset.item() == pytest.approx(0.03)


@parametrize_modes
@pytest.mark.parametrize(
    ("algorithm", "clip_function"), [(None, nn.utils.clip_grad_norm_), ("value", nn.utils.clip_grad_value_)]
)
def test_gradient_clip_val_replaces_train_clip(base, algorithm, clip_function):
    method = create_sgd_class(base)(PointNet(), train=Train(clip=0.01))
    trainer = build_trainer(max_epochs=1, gradient_clip_val=0.2, gradient_clip_algorithm=algorithm)
    trainer.fit(method, build_loader())
    expected = run_sgd_loop(build_loader(), lambda parameters: clip_function(parameters, 0.2))
    torch.testing.assert_close(method.generator.net.state_dict(), expected)
    assert trainer.global_step == 4


@pytest.mark.parametrize("micro_batch", [None, 3])
def test_accumulate_grad_batches_matches_larger_batches(micro_batch):
    method = create_sgd_class(Regression)(PointNet(), train=Train(clip=None, micro_batch=micro_batch))
    trainer = build_trainer(max_epochs=2, accumulate_grad_batches=2)
    trainer.fit(method, build_loader(batch_size=8))
    torch.testing.assert_close(method.generator.net.state_dict(), run_sgd_loop(2 * list(build_loader(batch_size=16))))
    assert (trainer.global_step, method.progress.step, method.batch_size) == (8, 8, 16)


def test_accumulated_batches_have_distinct_examples_and_noise():
    examples, noises = [], []

    class Recording(flowzoo.FlowMatching):
        def attach_noise(self, batch, rng):
            batch = super().attach_noise(batch, rng)
            examples.append(batch.x), noises.append(batch.noise)
            return batch

    data = flowzoo.TensorData(POINTS[:48], holdout=0, batch_size=8)
    build_trainer(max_epochs=2, accumulate_grad_batches=3).fit(Recording(PointNet()), data)
    assert len(torch.cat(noises).unique(dim=0)) == 96
    assert torch.cat(examples).unique(dim=0, return_counts=True)[1].tolist() == [2] * 48


def test_accumulate_grad_batches_is_rejected_by_alternating_methods():
    with pytest.raises(FlowzooError, match=r"`accumulate_grad_batches` must be 1 for Distillation.*got 2"):
        build_trainer(accumulate_grad_batches=2).fit(flowzoo.Distillation(build_teacher()), flowzoo.StepData(8))


@pytest.mark.parametrize(
    ("method_class", "options"),
    [(flowzoo.FlowMatching, {}), (flowzoo.FlowMatching, {"coupling": "optimal-transport"}), (flowzoo.MeanFlow, {})],
)
def test_micro_batches_do_not_change_noise_times_or_pairs(method_class, options):
    def train_weights(micro_batch):
        method = create_sgd_class(method_class)(PointNet(), train=Train(micro_batch=micro_batch), **options)
        build_trainer(max_steps=4).fit(method, build_loader())
        return method.generator.state_dict(), method.history[-1]["loss"]

    torch.testing.assert_close(train_weights(5), train_weights(None), atol=1e-5, rtol=0)


def test_max_steps_counts_generator_updates():
    method, trainer = flowzoo.Distillation(build_teacher(), warm_start=0, fake_steps=3), build_trainer(max_steps=5)
    trainer.fit(method, flowzoo.StepData(batch_size=8))
    update_counts = [next(iter(optimizer.state.values()))["step"] for optimizer in trainer.optimizers]
    assert (trainer.global_step, method.progress.step, *update_counts) == (5, 5, 5, 15)


def test_second_trainer_continues_for_its_own_max_steps():
    class LearningRateRecorder(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            learning_rates.append(optimizer.param_groups[0]["lr"])

    method, learning_rates = flowzoo.FlowMatching(PointNet()), []
    build_trainer(max_steps=6).fit(method, build_loader())
    build_trainer(max_steps=4, callbacks=[LearningRateRecorder()]).fit(method, build_loader())
    assert method.progress.step == 10 and len(learning_rates) == 4 and min(learning_rates) > 0


def test_scalar_loss_is_rejected():
    class ScalarLoss(Regression):
        def compute_loss(self, batch, rng):
            return super().compute_loss(batch, rng).mean()

    with pytest.raises(FlowzooError, match=r"shape \(16,\); got shape \(\)"):
        build_trainer(max_steps=1).fit(ScalarLoss(PointNet()), build_loader())


@pytest.mark.parametrize("hook", ["on_train_start", "optimizer_step"])
def test_hook_override_without_super_is_rejected(hook):
    overrides = {
        "on_train_start": lambda self: None,
        "optimizer_step": lambda self, epoch, index, optimizer, closure: optimizer.step(closure),
    }
    method = type("Incomplete", (Regression,), {hook: overrides[hook]})(PointNet())
    with pytest.raises(FlowzooError, match=rf"must call `super\(\).{hook}`"):
        build_trainer(max_steps=2).fit(method, build_loader())


def test_second_fit_updates_the_fake_field():
    method = flowzoo.Distillation(build_teacher(), warm_start=0)
    build_trainer(max_steps=2).fit(method, flowzoo.StepData(8))
    weights = copy_weights(method.fake)
    build_trainer(max_steps=2).fit(method, flowzoo.StepData(8))
    assert not any(value.equal(weights[key]) for key, value in method.fake.state_dict().items())


def test_fit_after_exhausted_budget_warns(caplog):
    method = Regression(PointNet(), train=Train(steps=2))
    build_trainer(max_steps=9).fit(method, build_loader())
    assert "exhausted" not in caplog.text
    build_trainer(max_steps=9).fit(method, build_loader())
    assert "(`steps`=2, `minutes`=None) is exhausted at step 2" in caplog.text


def test_default_optimizer_without_its_scheduler_uses_the_peak_learning_rate():
    class Unscheduled(Regression):
        def configure_optimizers(self):
            return super().configure_optimizers()[0]

    method = Unscheduled(PointNet(), train=Train(lr=0.01, warmup=100))
    build_trainer(max_steps=2).fit(method, build_loader())
    assert method.history[-1]["lr"] == 0.01


def test_fused_optimizer_is_clipped_under_bfloat16():
    class Fused(Regression):
        def configure_optimizers(self):
            return torch.optim.SGD(self.generator.parameters(), lr=1.0, fused=True)

    method = Fused(PointNet(), train=Train(clip=0.01))
    build_trainer(max_steps=1, precision="bf16-mixed").fit(method, build_loader())
    final, initial = (nn.utils.parameters_to_vector(net.parameters()) for net in (method.generator, PointNet()))
    assert (final - initial).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_ema_follows_a_layer_that_a_callback_unfreezes():
    class Unfreezing(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.generator.net.layers[0].requires_grad_(True)

    method = create_sgd_class(Regression)(PointNet(), train=Train(ema=0))
    method.generator.net.layers[0].requires_grad_(False)
    build_trainer(max_steps=2, callbacks=[Unfreezing()]).fit(method, build_loader())
    assert not method.generator.net.layers[0].weight.equal(PointNet().layers[0].weight)
    torch.testing.assert_close(method.ema.state_dict(), method.generator.state_dict())


def test_teacher_pairs_match_the_size_of_each_batch():
    class Recording(flowzoo.Reflow):
        def compute_loss(self, batch, rng):
            row_counts.append(len(batch.x))
            return super().compute_loss(batch, rng)

    row_counts = []
    build_trainer(max_epochs=2).fit(Recording(build_teacher(), teacher_steps=2), build_loader(40, 16))
    assert row_counts == [16, 16, 8] * 2
