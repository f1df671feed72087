import pytest

from flowzoo.cli.flags import replace_parameters
from flowzoo.utils import cache
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger

FLAGS = {"batch_size": "--batch-size", "n": "-n", "overwrite": "--overwrite", "method": "--method"}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`batch_size` must be >= 1, got 0.", "--batch-size must be >= 1, got 0."),
        ("Reduce `n`, or `batch_size` (`n`).", "Reduce -n, or --batch-size (-n)."),
        ("The model's `n`=3 exceeds the runs' `n`.", "The model's -n=3 exceeds the runs' -n."),
        ('Pass `overwrite=True` or `method="uniform"`.', "Pass --overwrite or --method uniform."),
        ("Column 'a' needs `n`, unlike 'b'.", "Column 'a' needs -n, unlike 'b'."),
    ],
)
def test_parameters_become_flags(message, expected):
    assert replace_parameters(message, FLAGS) == expected


@pytest.mark.parametrize(
    "message",
    [
        "Set `net`, or run `flowzoo eval --data`.",
        "Cannot read /data/`n`/a.csv or `n`.csv or /data/`n`",
        "There is no column named '`n`' or 'the `n` column' or \"it's `n` too\".",
        "Columns:\n  `n`  number",
        "my `n` file.csv does not exist.",
    ],
)
def test_other_text_is_unchanged(message):
    assert replace_parameters(message, FLAGS, ["--out=my `n` file.csv"]) == message


def test_command_translates_errors_and_log_records_while_it_runs(cli, monkeypatch, capsys):
    def raise_error():
        logger.info("Pass `as_json`, not `%s`.", "keep_gb")
        raise FlowzooError("`as_json` is invalid.")

    monkeypatch.setattr(cache, "summarize_cache", raise_error)
    assert cli("cache", "info") == (1, "", "Pass --json, not `keep_gb`.\nError: --json is invalid.\n")
    logger.info("`as_json`")
    assert capsys.readouterr().err == "`as_json`\n"
