"""Word lists in the locales of Faker and Mimesis: personal names, and the vocabulary that is not a name."""

import importlib
import json
import pkgutil
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from flowzoo.utils.cache import get_or_create_cache_entry
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import hash_values

DIACRITICS_PATTERN = re.compile("[\u0300-\u036f]")
GIVEN_NAME_LISTS, SURNAME_LISTS = r"\w*first_\w*names\w*", r"\w*last_\w*names\w*"
PLACE_LISTS = "cities|city_names|countries|states|provinces|regions|municipalities|prefectures|counties"
CATEGORY_KEYS = {
    "datetime": ("day", "month", "periodicity"),
    "finance": ("banks",),
    "food": ("dishes", "drinks", "fruits", "spices", "vegetables"),
    "person": ("gender", "language", "nationality", "occupation", "academic_degree"),
    "text": ("answers", "color", "level"),
}
COMMON_NAME_LOCALES = ("de_DE", "en_GB", "en_US", "es_ES", "fr_FR", "it_IT", "pt_BR", "ru_RU")


@dataclass(frozen=True)
class Lexicon:
    """Sets of names and other words, all folded with `fold_text`."""

    given_names: frozenset[str]
    surnames: frozenset[str]
    common_given_names: frozenset[str]
    english_words: frozenset[str]
    place_names: frozenset[str]
    non_names: frozenset[str]  # words, places, colors, months, foods, occupations and car makes


def fold_text(text: str) -> str:
    """Apply case folding and remove diacritics."""
    return unicodedata.normalize("NFC", DIACRITICS_PATTERN.sub("", unicodedata.normalize("NFKD", text.casefold())))


def collect_strings(data: Any, strings: set[str]) -> set[str]:
    """Add the strings in nested lists and dicts to `strings`."""
    for item in [*data, *data.values()] if isinstance(data, dict) else data:
        if isinstance(item, str):
            strings.add(item)
        elif isinstance(item, (dict, list, tuple)):
            collect_strings(item, strings)
    return strings


def fold_strings(*sources: Any) -> frozenset[str]:
    """Return the folded strings in nested lists and dicts."""
    return frozenset(fold_text("\n".join(collect_strings(sources, set()))).split("\n"))


def load_faker_lists(provider: str, attribute_pattern: str, locale_prefix: str | tuple[str, ...] = "") -> list[Any]:
    """Return the matching attributes of a Faker provider, in each locale that starts with `locale_prefix`."""
    package = importlib.import_module(f"faker.providers.{provider}")
    locales = [module.name for module in pkgutil.iter_modules(package.__path__) if module.ispkg]
    classes = [
        importlib.import_module(f"{package.__name__}.{locale}").Provider
        for locale in locales
        if locale.startswith(locale_prefix)
    ]
    return [data for cls in classes for name, data in vars(cls).items() if re.fullmatch(attribute_pattern, name)]


def load_mimesis_lists(dataset: str, keys: Iterable[str], locale_prefix: str = "") -> list[Any]:
    """Return the `keys` of a Mimesis dataset, in each locale that starts with `locale_prefix`."""
    locales = (locale for locale in (files("mimesis") / "datasets").iterdir() if locale.name.startswith(locale_prefix))
    paths = (locale / f"{dataset}.json" for locale in locales)
    documents = [json.loads(path.read_bytes()) for path in paths if path.is_file()]
    lists = [document.get(key) for document in documents for key in keys]
    return [list(data.values()) if isinstance(data, dict) else data for data in lists]


def build_lexicon() -> Lexicon:
    """Build the lexicon from the installed Faker and Mimesis packages."""
    from mimesis.datasets import AUTO_MANUFACTURERS

    given_names = fold_strings(load_faker_lists("person", GIVEN_NAME_LISTS), load_mimesis_lists("person", ["names"]))
    surnames = fold_strings(load_faker_lists("person", SURNAME_LISTS), load_mimesis_lists("person", ["surnames"]))
    common_given_names = fold_strings(load_faker_lists("person", GIVEN_NAME_LISTS, COMMON_NAME_LOCALES))
    common_names = common_given_names | fold_strings(load_faker_lists("person", SURNAME_LISTS, "en_US"))

    def load_words(locale_prefix: str) -> frozenset[str]:
        # The word lists of Mimesis come from word frequencies, so they include common names.
        frequent_words = fold_strings(load_mimesis_lists("text", ["words"], locale_prefix)) - common_names
        return frequent_words | fold_strings(load_faker_lists("lorem", "word_list|parts_of_speech", locale_prefix))

    place_names = fold_strings(
        load_faker_lists("address", PLACE_LISTS),
        load_mimesis_lists("address", ["city", "country", "state", "continent"]),
    )
    place_names |= {name[:-1] for name in place_names if name.endswith(tuple("都府県市省"))}
    categories = fold_strings(
        [load_mimesis_lists(dataset, keys) for dataset, keys in CATEGORY_KEYS.items()],
        load_faker_lists("color", "all_colors"),
        load_faker_lists("job", "jobs"),
        AUTO_MANUFACTURERS,
    )
    non_names = load_words("") | place_names | categories
    return Lexicon(given_names, surnames, common_given_names, load_words("en"), place_names, non_names)


@cache
def load_lexicon() -> Lexicon:
    """Return the lexicon from the disk cache, because building it takes about a second."""

    def write_lexicon(path: Path) -> None:
        path.write_text(json.dumps({name: list(words) for name, words in vars(build_lexicon()).items()}))

    def read_lexicon(path: Path) -> Lexicon:
        return Lexicon(**{name: frozenset(words) for name, words in json.loads(path.read_bytes()).items()})

    source_code = Path(__file__).read_text("utf-8")
    key = hash_values(source_code, version("faker"), version("mimesis"), unicodedata.unidata_version)
    try:
        return get_or_create_cache_entry(f"lexicon/{key}.json", write_lexicon, read_lexicon)
    except (FlowzooError, OSError):  # Reading a table must not require a writable cache.
        return build_lexicon()
