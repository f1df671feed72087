"""The disk cache of the name lists."""

import pytest

from flowzoo.modalities.table.schema import lexicon

load_without_memoization = lexicon.load_lexicon.__wrapped__


@pytest.fixture(scope="module")
def expected():
    return lexicon.build_lexicon()


@pytest.fixture
def build_calls(expected, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setenv("FLOWZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(lexicon, "build_lexicon", lambda: calls.append(None) or expected)
    return calls


def test_lexicon_is_built_once_per_package_version(expected, build_calls, monkeypatch):
    assert load_without_memoization() == load_without_memoization() == expected and len(build_calls) == 1
    monkeypatch.setattr(lexicon, "version", lambda package: "0.0")
    assert load_without_memoization() == expected and len(build_calls) == 2


def test_truncated_cache_entry_is_rebuilt(expected, build_calls, tmp_path):
    load_without_memoization()
    (path,) = tmp_path.glob("cache/lexicon/*.json")
    path.write_bytes(path.read_bytes()[:1000])
    assert load_without_memoization() == expected and len(build_calls) == 2


def test_lexicon_loads_without_writable_cache(expected, build_calls, tmp_path):
    (tmp_path / "cache").write_text("a file instead of a directory")
    assert load_without_memoization() == expected
