"""The codec's keys in config.json are those of model format 1, whatever its fields are named."""

import json

import pytest

from flowzoo.codecs.table.codec import TableCodec
from tests.support.paths import ROOT, STORED

CONFIG_PATHS = sorted([*STORED.glob("*/*/config.json"), *ROOT.glob("flowzoo/zoo/models/*/config.json")])
CODEC_CONFIGS = {path.parent.name: json.loads(path.read_bytes())["space"]["codec"] for path in CONFIG_PATHS}
TABLE_MODELS = [name for name, config in CODEC_CONFIGS.items() if config["kind"] == "table"]
# Keys that older models lack, with the value that loading gives them.
ADDED_KEYS = {
    "sentinels": [],
    "entity_key": {"id_column": None, "static_columns": []},
    "span_bounds": [],
    "template": "",
    "rounds_cells": False,
    "width": 0,
    "indian_grouping": False,
    "negative_style": "leading",
    "float_format": "",
    "duration": None,
    "pair": None,
    "other_formats": [],
    "output_format_count": 1,
    "parses_serials": False,
    "small_half": False,
    "meridiem_tail": "",
    "omits_midnight": False,
    "zone_labels": {},
}


def remove_added_keys(config):
    if isinstance(config, list | tuple):
        return [remove_added_keys(item) for item in config]
    if not isinstance(config, dict):
        return config
    return {key: remove_added_keys(value) for key, value in config.items() if (key, value) not in ADDED_KEYS.items()}


def test_stored_and_shipped_table_models_are_discovered():
    assert {"table", "table-one-step", "it-gan", "adult-flow", "adult-itgan"} <= set(TABLE_MODELS)


@pytest.mark.parametrize("name", TABLE_MODELS)
def test_stored_codec_config_round_trips_unchanged(name):
    expected = {key: value for key, value in CODEC_CONFIGS[name].items() if key != "kind"}
    codec = TableCodec.from_config(expected)
    assert remove_added_keys(codec.get_config()) == remove_added_keys(expected)
    assert TableCodec.from_config(json.loads(json.dumps(codec.get_config()))) == codec
