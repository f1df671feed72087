"""Detects personally identifiable information (PII): ids, names, e-mail addresses and free text."""

from typing import Literal

import numpy as np
import pandas as pd

from flowzoo.modalities.table.schema.headers import (
    ADDRESS_WORDS,
    CODE_WORDS,
    FREE_TEXT_WORDS,
    ID_WORDS,
    NUMBER_WORDS,
    PERSON_ROLE_WORDS,
    POSSIBLE_ID_WORDS,
    POSTAL_WORDS,
    is_measure,
    is_non_person_header,
    tokenize_header,
)
from flowzoo.modalities.table.schema.person_names import MAX_CATEGORY_COUNT, classify_names, contains_full_name
from flowzoo.utils.errors import FlowzooError

PIIKind = Literal["id", "name", "email", "text"]
MAX_TEXT_SAMPLE, MAX_NAME_SAMPLE, MAX_INTEGER_SAMPLE = 2000, 300, 5000
EMAIL_PATTERN = r"[^\s@]+@[^\s@]+\.[^\s@]+"
LONG_NUMBER = r"(?:[0-9][ ().-]{0,2}){9}|^[0-9]{3}[ .-]?[0-9]{4}$|^[0-9]{7,}$|^(?:[0-9]{1,3}\.){3}[0-9]{1,3}$"
RANGE_OR_PERIOD = (
    r"[0-9]{1,7}[01] ?- ?[0-9]{1,7}(?:0|9)|[0-9]{4}-[0-9]{2}-[0-9]{2}.*|(?:19|20)[0-9]{2}[- /]?[A-Z][0-9]{1,2}"
)
STREET_ADDRESS = (
    r"(?i)^[0-9]+[a-z]?,? .*\b(?:street|st|road|rd|avenue|ave|lane|ln|boulevard|blvd|rue)\b"
    r"|(?:stra(?:ß|ss)e|str\.|gasse|weg|straat|laan|gatan|^(?:calle|avenida|rua|via|ul\.) .*|ул\..*) [0-9]"
    r"|[路街].*[0-9]+号|丁目"
)
# North American, Chinese and Indian numbering plans, and the prefixes of E.164 mobile numbers without the plus sign.
PHONE_PLANS = (
    "1?[2-9][0-9]{2}[2-9][0-9]{6}",
    "(?:86)?1[3-9][0-9]{9}",
    "(?:91)?[6-9][0-9]{9}",
    "(?:44|49|33|34|39|55|79)[0-9]{9,11}",
)
MIN_PHONE_SAMPLE_SIZE = 30  # below this count, amounts match a numbering plan by chance


def mark_identifying_texts(texts: pd.Series) -> np.ndarray:
    """Mark the texts that contain an e-mail address or a long number."""
    has_long_number = texts.str.contains(LONG_NUMBER) & ~texts.str.fullmatch(RANGE_OR_PERIOD)
    return np.asarray(texts.str.contains(EMAIL_PATTERN) | has_long_number, dtype=bool)


def is_id_by_header(name: object, texts: pd.Series, entity_count: int) -> bool:
    """Return whether the header names an id and the unique `texts` are numerous or long enough to be ids."""
    header, lengths = tokenize_header(name), texts.str.len()
    subject = ([word for word in header if word not in NUMBER_WORDS] or [""])[-1]
    has_digits, is_numbered = (
        texts.str.contains("[0-9]").mean() > 0.5,
        not NUMBER_WORDS.isdisjoint({header[0], header[-1]}),
    )
    is_high_cardinality = len(texts) > min(MAX_CATEGORY_COUNT, entity_count / 2)
    is_long = has_digits and lengths.median() >= 5 and not is_non_person_header(header)
    if subject in ID_WORDS or header[0] == "id" or (is_numbered and subject in PERSON_ROLE_WORDS | POSSIBLE_ID_WORDS):
        return bool(is_high_cardinality or is_long)
    if is_measure(header) or not has_digits:
        return False
    if subject in PERSON_ROLE_WORDS | POSSIBLE_ID_WORDS:  # `staff` and `order` may also be a count or an amount.
        if not texts.str.fullmatch("[0-9]+").all():
            return bool(is_long or (is_high_cardinality and header == [subject]))
        is_dense = np.ptp(texts.astype(float)) < 1.1 * len(texts) and subject != "staff"
        return bool((is_long and has_fixed_length(texts)) or (is_high_cardinality and is_dense and header == [subject]))
    is_sparse = is_long or len(texts) > entity_count / 5
    return bool(header[-1] in NUMBER_WORDS and header[-1] != "code" and is_high_cardinality and is_sparse)


def has_fixed_length(texts: pd.Series) -> bool:
    """Return whether at least 95% of `texts` have the same length."""
    return bool(texts.str.len().value_counts(normalize=True).max() >= 0.95)


def has_luhn_checksum(digits: str) -> bool:
    """Return whether `digits` pass the Luhn check, as payment card numbers do."""
    weighted = (int(digit) * (1 + index % 2) for index, digit in enumerate(reversed(digits)))
    return sum(number % 10 + number // 10 for number in weighted) % 10 == 0


def is_unix_time(values: np.ndarray) -> bool:
    """Return whether nearly all `values` are Unix times from 1985 to 2039, in s, ms, µs or ns."""
    return any(((values > 4.7e8 * scale) & (values < 2.2e9 * scale)).mean() >= 0.95 for scale in (1, 1e3, 1e6, 1e9))


def is_integer_id(name: object, unique_values: np.ndarray, entity_count: int) -> bool:
    """Distinguish ids from amounts. Magnitude alone is no evidence, unless a float64 cannot hold the digits."""
    header, sample = tokenize_header(name), unique_values[:MAX_INTEGER_SAMPLE]
    if (unique_values < 0).mean() > 0.05 or not POSTAL_WORDS.isdisjoint(header):
        return False
    texts = pd.Series(sample).map("{:.0f}".format).astype("str")
    if is_id_by_header(name, texts, entity_count * len(texts) // len(unique_values)):
        return True
    if is_measure(header) or (sample % 10 == 0).mean() > 0.5 or (sample % 100 == 99).mean() > 0.5:
        return False
    count, digit_count = len(unique_values), texts.str.len().median()
    low, high = np.quantile(unique_values, [0.02, 0.98])
    if count >= 0.99 * entity_count and entity_count > MAX_CATEGORY_COUNT and high - low < 2 * count:
        return True  # a row counter
    if digit_count >= 9 and count >= 3 and texts[:100].map(has_luhn_checksum).mean() >= 0.9:
        return True  # payment cards and IMEIs
    if is_unix_time(sample):
        return False
    if digit_count >= 15:
        return True
    if not has_fixed_length(texts):
        return False
    if count >= MIN_PHONE_SAMPLE_SIZE and any(
        texts.str.fullmatch(numbering_plan).mean() >= 0.99 for numbering_plan in PHONE_PLANS
    ):
        return True
    is_repeated = count <= entity_count / 3
    has_common_prefix = high - low < low / 1000
    if digit_count >= 9:
        return bool(is_repeated or has_common_prefix)
    return bool(digit_count >= 6 and is_repeated and count > MAX_CATEGORY_COUNT)


def is_free_text(header: list[str], texts: pd.Series, rare_fraction: float) -> bool:
    """Detect addresses and sentences in the unique `texts`.

    `rare_fraction` is the fraction of cells whose value has a count below `min_count`.
    """
    word_count = np.mean([len(text.split()) for text in texts])
    is_open_set = len(texts) > MAX_CATEGORY_COUNT or rare_fraction >= 0.2
    if texts.str.contains(STREET_ADDRESS).mean() > 0.5:
        return True
    if not ADDRESS_WORDS.isdisjoint(header) and not is_non_person_header(header):
        return bool(is_open_set or (word_count > 1 and texts.str.contains("[0-9]").mean() > 0.5))
    if is_open_set and (header[-1] in FREE_TEXT_WORDS or word_count >= 8):
        return True
    if word_count < 4 or is_non_person_header(header):
        return bool(word_count >= 4 and rare_fraction >= 0.5)
    return bool(rare_fraction >= 1 / 3 or texts[:MAX_NAME_SAMPLE].map(contains_full_name).mean() >= 0.3)


def detect_text_pii(name: object, unique_texts: pd.Series, counts: np.ndarray, min_count: int) -> PIIKind | None:
    """Return the kind of PII in a text column, or None. `counts` holds the entity count of each of `unique_texts`."""
    header, entity_count = tokenize_header(name), int(counts.sum())
    sample = unique_texts.iloc[np.argsort(-counts, kind="stable")[:MAX_TEXT_SAMPLE]]
    rare_fraction = counts[counts < min_count].sum() / entity_count
    if rare_fraction < 0.05:  # Rare values are never stored, so a few outliers must not determine the kind.
        unique_texts = unique_texts[counts >= min_count]
        sample = sample[: len(unique_texts)]
    if sample.str.fullmatch(EMAIL_PATTERN).mean() > 0.5:
        return "email"
    name_class = classify_names(header, sample[:MAX_NAME_SAMPLE].tolist())
    if name_class == "name" or (name_class == "ambiguous" and rare_fraction > 0.5):
        return "name"
    if is_free_text(header, sample, rare_fraction):
        return "text"
    if name_class == "ambiguous":
        raise FlowzooError(
            f"The column '{name}' may contain personal names, such as {sample.iloc[0]!r}. Set data.columns.{name}=name "
            f"to replace them with placeholders, or data.columns.{name}=category to keep them."
        )
    is_single_word = np.mean([len(text.split()) for text in sample]) < 1.5
    has_letters = sample.str.contains("[A-Za-z]").mean() > 0.5 and sample.str.fullmatch(RANGE_OR_PERIOD).mean() < 0.5
    is_serial = (sample.str.count("[0-9]") >= 4) & ~sample.str.contains(".", regex=False)
    serial_fraction = np.average(is_serial, weights=np.sort(counts)[::-1][: len(sample)])
    is_code_list = rare_fraction < 0.5 and (is_non_person_header(header) or not CODE_WORDS.isdisjoint(header))
    has_serials = has_letters and is_single_word and serial_fraction > 0.9 and not is_code_list
    if (has_serials and len(unique_texts) > MAX_CATEGORY_COUNT) or mark_identifying_texts(sample).mean() > 0.5:
        return "id"
    if is_id_by_header(name, unique_texts, entity_count):
        return "id"
    if rare_fraction > (0.5 if has_letters and len(unique_texts) > 5 * MAX_CATEGORY_COUNT else 0.9):
        return "id" if is_single_word else "text"
    return None
