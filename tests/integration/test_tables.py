"""End-to-end tests of tables: the flow, its distillation, sampling and evaluation."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from lightning import Trainer
from scipy.spatial.distance import cdist
from scipy.stats import ks_2samp
from torch import nn

import flowzoo
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.categorical_flow import CategoricalFlow
from flowzoo.modalities.table.evaluator import TableEvaluator
from flowzoo.runs.sample import parse_where
from tests.support.runs import load_weights
from tests.support.tables import make_people_table

REAL = make_people_table()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"data.target": "member", "train.batch_size": 256, "eval.n": 1000, "trainer.accelerator": "cpu"}
    return flowzoo.train("table", settings, data=REAL, out=tmp_path_factory.mktemp("runs") / "people")


@pytest.fixture(scope="module")
def student(run):
    settings = {"train.steps": 200, "method.width": 128, "eval.n": 500, "trainer.accelerator": "cpu"}
    return flowzoo.train("distill", settings, teacher=run, out=run.with_name("student"))


class ZeroNetwork(nn.Module):
    def forward(self, x, t):
        return torch.zeros_like(x)


def test_zero_network_samples_marginal_token_frequencies():
    counts = [[700, 200, 98, 2], [10 * (i + 1) for i in range(20)]]
    vocabulary = [
        {"counts": counts[0], "ranks": None},
        {"counts": counts[1], "ranks": [*range(20)], "spans": [True] * 20},
    ]
    field = CategoricalFlow(ZeroNetwork(), vocabulary)
    noise = torch.randn(40_000, *field.latent_shape, generator=torch.Generator().manual_seed(0))
    for sampling in (
        field.default_sampling,
        SamplingConfig("multistep", 32),
        SamplingConfig("dopri5"),
        SamplingConfig("euler", 1),
    ):
        x = field.generate(noise, {}, {}, sampling)
        for slot, token_counts in enumerate(counts):
            frequencies = np.bincount(x[:, slot, 0].long()) / len(x)
            np.testing.assert_allclose(frequencies, np.divide(token_counts, sum(token_counts)), atol=0.008)
    assert ks_2samp(x[:, 0, 1], np.linspace(-1, 1, 9999)).statistic < 0.01


@pytest.mark.parametrize("model", ["run", "student"])
def test_samples_match_real_statistics(model, request):
    rows = flowzoo.load(request.getfixturevalue(model)).sample(4000)
    assert len(rows) == 4000 and rows.dtypes.equals(REAL.dtypes) and rows.customer_id.is_unique
    assert (rows.claims == 0).mean() == pytest.approx(0.92, abs=0.025)
    assert rows.children.isna().mean() == pytest.approx(0.2, abs=0.04)
    assert rows.groupby("group").member.mean().tolist() == pytest.approx([0.9, 0.1], abs=0.13)
    assert rows.age.corr(rows.base) > 0.8 and ks_2samp(rows.total, REAL.total).statistic < 0.06


def test_run_stops_at_plateau_without_memorizing(run):
    about = flowzoo.load(run).metadata
    assert 20 < pd.read_csv(run / "metrics.csv").step.max() < 2000
    assert about.scores["near_copies"] < 0.15 and about.scores["utility"] > about.real_scores["utility"] - 0.08
    settings = {"data.target": "member", "train.batch_size": 256, "eval.n": 1000, "trainer.accelerator": "cpu"}
    before = (run / "checkpoints/last.ckpt").stat().st_mtime_ns
    flowzoo.train("table", settings, data=REAL, out=run)
    assert (run / "checkpoints/last.ckpt").stat().st_mtime_ns == before


def test_run_directory_contains_no_pii(run, cli):
    assert cli("eval", run, "-n", 300)[0] == 0
    stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    secrets = ["Quimby", "mail.test", "40001234", repr(float(REAL.base.max())), repr(float(REAL.total.min()))]
    assert not [secret for secret in secrets if secret.encode() in stored]


@pytest.mark.slow
def test_plateau_run_resumes_bit_identically():
    def train_table(out):
        return flowzoo.train(
            "table",
            {"train.save_every": 15, "train.keep": 99, "eval": None},
            data=REAL[["age", "base", "city"]][:200],
            out=out,
        )

    expected = load_weights(train_table("run") / "checkpoints/last.ckpt")
    steps = sorted(Path("run/checkpoints").glob("step-*"), key=lambda path: int(path.stem[5:]))
    for checkpoint in (steps[0], steps[-2]):  # before the plateau, and after it
        checkpoint.replace("run/checkpoints/last.ckpt")
        torch.testing.assert_close(load_weights(train_table("run") / "checkpoints/last.ckpt"), expected, atol=0, rtol=0)


def test_samples_depend_only_on_seed(run):
    model = flowzoo.load(run)
    pd.testing.assert_frame_equal(model.sample(70, seed=3, batch_size=33), model.sample(300, seed=3)[:70])
    assert not model.sample(70, seed=4).equals(model.sample(70, seed=3))


def test_where_returns_n_matching_rows(run, student):
    flow = flowzoo.load(run)
    rare = flow.sample(3000, where={"plan": "platinum", "zip": "02116"})
    assert len(rare) == 3000 and set(zip(rare.plan, rare.city, strict=True)) == {("platinum", "Boston")}
    for model in (flow, flowzoo.load(student)):
        rows = model.sample(500, where={"member": False})
        assert len(rows) == 500 and not rows.member.any() and (rows.age < 40).mean() > 0.6
    assert flow.sample(20, where={"children": None}).children.isna().all()
    for model, n, where, message in (
        (flowzoo.load(student), 10**6, {"plan": "platinum"}, "too few to find 1,000,000"),
        (flow, 5, {"plan": "platnum"}, "Did you mean 'platinum'"),
        (flow, 5, {"town": "Reno"}, "no column 'town'"),
        (flow, 5, {"city": "Reno", "zip": "02116"}, "never occurs together with"),
        (flow, 5, {"city": ["Reno"]}, "one value"),
        (flow, 5, {"name": "Zelda"}, "cannot filter by 'name'"),
        (flow, 5, {"base": 41234.5}, "Too few rows"),
    ):
        with pytest.raises(flowzoo.FlowzooError, match=message):
            model.sample(n, where=where)
    assert parse_where(["income=<=50K", "a=b=c"], ["income", "a", "a=b"]) == {"income": "<=50K", "a=b": "c"}


def test_sample_files_equal_python_samples(student, cli):
    expected = flowzoo.load(student).sample(20_000, seed=2)
    for name, n in (("rows.parquet", 20_000), ("rows.csv", 20_000), ("rows.xlsx", 50)):
        assert cli("sample", student, "-n", n, "--seed", 2, "--out", name)[0] == 0
    pd.testing.assert_frame_equal(pd.read_parquet("rows.parquet"), expected)
    options = {"dtype": {"zip": str, "children": "Int64"}, "parse_dates": ["joined", "left"]}
    pd.testing.assert_frame_equal(pd.read_csv("rows.csv", **options), expected, check_dtype=False)
    pd.testing.assert_frame_equal(
        pd.read_excel("rows.xlsx", engine="openpyxl", **options), expected[:50], check_dtype=False
    )
    for arguments, message in ((("--out", "rows.png"), ".parquet"), (("-n", 2**20, "--out", "big.xlsx"), "at most")):
        status, _, errors = cli("sample", student, *arguments)
        assert status == 1 and message in errors


def test_cells_are_escaped_in_workbooks_and_reports(cli):
    cells = ["=1+1", "{=SUM(A1)}", "<script>alert(1)</script>", "$\\frac{$", "https://example.com", "日本語"]
    pd.DataFrame({"=a.b <i>": cells * 70, "x": np.arange(420) % 7}).to_csv("t.csv", index=False)
    assert cli("train", "table", "data.path=t.csv", "train.steps=3", "eval.n=64", "--out", "run")[0] == 0
    assert cli("sample", "run", "-n", 200, "--out", "rows.xlsx")[0] == 0
    column = next(openpyxl.load_workbook("rows.xlsx").active.columns)
    assert {cell.value for cell in column} == {"=a.b <i>", *cells} and {cell.data_type for cell in column} == {"s"}
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "<i>" not in page and "&lt;i&gt;" in page


def test_inspect_prints_column_types_and_applies_overrides(cli):
    REAL.rename(columns={"age": "age.years"}).to_csv("t.csv", index=False)
    status, text, _ = cli("data", "inspect", "t.csv", "data.columns.age.years=category")
    kinds = dict(line.split()[:2] for line in text.splitlines()[2:])
    assert status == 0 and (kinds["age.years"], kinds["zip"], kinds["joined"]) == ("category", "code", "date")
    assert "Quimby" not in text and "computed from base, bonus" in text


def test_scores_match_brute_force():
    columns = ["city", "age", "base", "member"]
    train, validation, fake = (
        make_people_table(400)[columns],
        make_people_table(200, 1)[columns],
        make_people_table(300, 2)[columns],
    )
    fake["base"] += 2000
    scores = flowzoo.evaluate(fake, data=train, holdout=validation, target="member")

    def encode_rows(frame):
        numbers = frame[["age", "base"]] / (2 * train[["age", "base"]].std(ddof=0))
        return np.hstack([numbers, pd.get_dummies(frame[["city", "member"]].astype(str)) / 2**0.5]).astype(float)

    errors = [
        (train[c].value_counts(normalize=True) - fake[c].value_counts(normalize=True)).abs().sum() / 2
        for c in ("city", "member")
    ]
    errors += [ks_2samp(train[c], fake[c]).statistic for c in ("age", "base")]
    sample_distances, validation_distances = (
        cdist(encode_rows(frame), encode_rows(train)).min(1) for frame in (fake, validation)
    )
    assert scores["shape_error"] == pytest.approx(np.mean(errors))
    assert scores["distance"] == pytest.approx(sample_distances.mean(), abs=1e-4)
    assert scores["near_copies"] == pytest.approx(
        (sample_distances <= np.quantile(validation_distances, 0.05)).mean(), abs=0.004
    )


def test_scores_detect_copies_and_shuffled_columns(cli):
    train, validation = make_people_table(1200), make_people_table(600, 1)
    shuffled = train.apply(lambda column: column.sample(frac=1, random_state=len(column.name)).to_numpy())
    for name, frame in {
        "train": train,
        "validation": validation,
        "fresh": make_people_table(1200, 2),
        "shuffled": shuffled,
    }.items():
        frame.to_csv(f"{name}.csv", index=False)
    arguments = "--data", "train.csv", "--holdout", "validation.csv", "--target", "member", "--json"
    copy, fresh, broken = map(
        json.loads, cli("eval", "train.csv", "fresh.csv", "shuffled.csv", *arguments)[1].splitlines()
    )
    assert (copy["membership"], copy["near_copies"], copy["distance"]) == (1, 1, 0) and copy["closer_to_train"] > 0.7
    for key in ("detection", "utility", "membership", "closer_to_train", "near_copies", "precision", "recall"):
        assert fresh[key] == pytest.approx(fresh["real"][key], abs=0.08), key
    assert broken["detection"] > 0.9 and broken["utility"] < 0.7 and broken["pair_error"] > 1.3 * fresh["pair_error"]


def test_privacy_metrics_require_unseen_validation_rows(run):
    model_scores, copy = flowzoo.evaluate(run, REAL, n=200)
    assert "membership" in model_scores and "membership" not in copy and model_scores["protocol"]["n_real"] == 1350
    assert "membership" not in flowzoo.evaluate(run, data=REAL[::-1], n=200)
    assert flowzoo.evaluate(run, holdout=make_people_table(100, 1), n=200)["protocol"]["n_real"] == 1350


def test_holdout_file_uses_same_read_options():
    for name in ("a.csv", "b.csv"):
        Path(name).write_text("x;y\n" + "4,917;a\n2,372;b\n" * 10)
    assert flowzoo.TableData("a.csv", holdout="b.csv", decimal=",").validation_dataset.values[:, 0].max() == 4.917


def test_init_keeps_columns_and_rejects_incompatible_data(run, student):
    short_run = {"train.steps": 2, "eval": None}
    assert list(
        flowzoo.load(flowzoo.train("table", short_run, data=make_people_table(300, 1), init=run)).sample(5)
    ) == list(REAL)
    for start, settings, rows, message in (
        (run, {"data.columns.city": "drop"}, REAL, "data.columns cannot change"),
        (run, {}, REAL.assign(age=REAL.age + 100, plan="gold"), r"age \(100%\).*plan \(100%\)"),
        (student, {}, REAL, "does not train"),
    ):
        with pytest.raises(flowzoo.FlowzooError, match=message):
            flowzoo.train("table", short_run | settings, data=rows, init=start)


@pytest.mark.parametrize(
    ("target", "key", "lower_bound"),
    [("member", "paper_auc", 0.75), ("base", "paper_r2", 0.7), ("city", "paper_f1_macro", 0.15)],
)
def test_itgan_paper_protocol_scores_real_rows(target, key, lower_bound):
    data = flowzoo.TableData(REAL[["age", "base", "member", "city"]][:500], target=target, holdout=0.3)
    assert lower_bound < TableEvaluator(data, 1000, paper=True).real_scores[key] < lower_bound + 0.25


def test_table_flow_trains_in_custom_trainer():
    data = flowzoo.TableData(REAL, batch_size=64)

    class LinearNetwork(nn.Linear):
        def forward(self, x, t):
            return super().forward(x)

    net = LinearNetwork(*[data.features] * 2)
    method, callback = flowzoo.FlowMatching(net, space=data.space), flowzoo.EvaluationCallback(n=100)
    Trainer(max_steps=12, callbacks=[callback], logger=False, enable_checkpointing=False, accelerator="cpu").fit(
        method, data
    )
    assert 0 < method.history[-1]["holdout_loss"] < method.history[0]["holdout_loss"]
    assert list(callback.best_model().sample(5)) == list(REAL)


def test_unsupported_table_settings_are_rejected(run):
    for recipe, settings, message in (
        ("table", {"data.holdout": 0}, "Set train.steps"),
        ("table", {"data.target": "name"}, "data.columns.name=category"),
        ("table", {"data.numbers": "modes"}, "data.numbers=bins"),
        ("meanflow", {"network.name": "mlp", "data.name": "table"}, "does not work on tables"),
        ("reflow", {"teacher": run}, "does not work on tables"),
    ):
        with pytest.raises(flowzoo.FlowzooError, match=message):
            flowzoo.train(recipe, settings, data=REAL)


def test_detection_of_real_rows_is_chance_for_sorted_file():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"level": random.normal(size=2000).round(3), "noise": random.normal(size=2000).round(3)})
    scores = flowzoo.evaluate(rows[1000:], data=rows[:1000].sort_values("level"))
    assert scores["detection"] == pytest.approx(0.5, abs=0.1) == scores["real"]["detection"]
