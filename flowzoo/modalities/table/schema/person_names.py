"""Detects personal names in a column, by comparing its values with name lists and other vocabulary."""

import re
from typing import Literal, NamedTuple

import numpy as np

from flowzoo.modalities.table.schema.headers import NAME_WORDS, is_non_person_header, is_person_header, split_words
from flowzoo.modalities.table.schema.lexicon import Lexicon, fold_text, load_lexicon

MAX_CATEGORY_COUNT = 20  # up to this many unique values, a header is insufficient evidence
MAX_NAME_LENGTH, MAX_NAME_TOKENS = 60, 5
HONORIFICS = split_words("dr dra dott frau herr miss mme mr mrs ms prof sir sr sra jr md phd rn bay bayan pan pani")
SURNAME_PARTICLES = split_words(
    "al ben bin binti da das de del della den der di do dos du el la le ten ter van von y zu"
)
ORGANIZATION_WORDS = split_words("ag bank co corp gmbh group hospital inc llc ltd plc school university")
GENERIC_NAME_WORDS = split_words("name names nom nombre nome naam")
CJK_NAME_PATTERN = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af々]{2,8}")
THAI_FULL_NAME = re.compile("(?:(?:นาย|นาง|นางสาว) )?[\u0e01-\u0e4e]{2,} +[\u0e01-\u0e4e]{2,}")
TOKEN_PATTERN = re.compile(r"[^\s,._]+")


class NameEvidence(NamedTuple):
    """The lexicon matches of a text. Florence has both `is_name` and `is_other`, and an unlisted word has neither."""

    is_name: bool
    is_other: bool
    is_full_name: bool = False


def match_name(text: str, lexicon: Lexicon) -> NameEvidence:
    """Match the words of one cell against the lexicon."""
    is_other = fold_text(text).strip() in lexicon.non_names
    text = re.sub("(?<=^[A-Z][a-z]{2})([a-z]*)(?=[A-Z][a-z]{2})", r"\1 ", text)  # JohnSmith
    folded = fold_text(text).strip()
    if CJK_NAME_PATTERN.fullmatch(compact := "".join(folded.split())):
        return match_cjk_name(compact, is_other, lexicon)
    tokens = TOKEN_PATTERN.findall(re.sub(r"\(.*?\)|\d+$", "", folded))
    if not tokens or len(text) > MAX_NAME_LENGTH or re.search(r"[\d&/:<=>@%+]", "".join(tokens)):
        return NameEvidence(False, True)
    words = [token for token in tokens if token not in HONORIFICS and token not in SURNAME_PARTICLES and len(token) > 1]
    if len(words) > MAX_NAME_TOKENS or not ORGANIZATION_WORDS.isdisjoint(tokens):
        return NameEvidence(False, True)
    lowercase_words = [fold_text(word) for word in text.split()[1:] if word.islower() and word.isalpha()]
    if text[0].isupper() and not set(words).isdisjoint(lowercase_words):  # sentence case
        return NameEvidence(False, True)
    in_given_names = [word.split("-")[0] in lexicon.given_names for word in words]
    in_surnames = [word.split("-")[-1] in lexicon.surnames for word in words]
    if len(tokens) == 1:
        is_abbreviation = len(folded) <= 2 or (len(folded) <= 3 and text.isupper() and not any(in_given_names))
        return NameEvidence(any(in_given_names + in_surnames) and not is_abbreviation, is_other or is_abbreviation)
    in_english = [word in lexicon.english_words for word in words]
    in_names = np.logical_or(in_given_names, in_surnames)
    if len(words) < 2:  # Dr. Okafor or J. Smith, as opposed to Plan B
        has_prefix = tokens[0] in HONORIFICS or "." in text
        return NameEvidence(
            bool(has_prefix and in_names.any()), is_other or (all(in_english) and not has_prefix), has_prefix
        )
    has_both_parts = any(in_given_names) and any(in_surnames) and in_names.sum() >= 2
    has_common_noun = any(
        is_english and not is_listed for is_english, is_listed in zip(in_english, in_names, strict=True)
    )
    has_distinctive_part = any(
        (is_given or is_family) and word not in lexicon.non_names
        for word, is_given, is_family in zip(words, in_given_names, in_surnames, strict=True)
    )
    is_name = not has_common_noun and (
        has_both_parts or has_distinctive_part or (in_given_names[0] and not in_english[0])
    )
    is_phrase = all(in_english) and not (words[0] in lexicon.common_given_names and in_surnames[-1])
    return NameEvidence(bool(is_name), is_other or has_common_noun or is_phrase, bool(is_name and in_names.sum() >= 2))


def match_cjk_name(text: str, is_other: bool, lexicon: Lexicon) -> NameEvidence:
    """Match a CJK name, which has no spaces and starts with the surname. The given name may be unlisted."""
    is_other = is_other or (len(text) > 2 and text[-1] in "市省县区州府県町村部科店型类色品院司系组局卡队시도군구")
    splits = [(text[:size], text[size:]) for size in (1, 2, 3) if text[:size] in lexicon.surnames]
    is_full_name = any(len(given_name) >= 2 and given_name in lexicon.given_names for _, given_name in splits)
    if (
        is_full_name
        or text in lexicon.given_names
        or any(len(given_name) <= len(surname) + 1 for surname, given_name in splits)
    ):
        # Many two-character words start with a character that is also a surname.
        return NameEvidence(True, is_other or (len(text) == 2 and text not in lexicon.surnames), is_full_name)
    return NameEvidence(False, is_other)


def contains_full_name(text: str) -> bool:
    """Find a given name followed by a surname, or an honorific followed by either, inside a sentence."""
    for first, second in re.findall(r"\b(?=([^\W\d_a-z]\w+)\.? ([^\W\d_a-z]\w+))", text):
        evidence = match_name(f"{first} {second}", load_lexicon())
        if first.istitle() and evidence.is_name and evidence.is_full_name and not evidence.is_other:
            return True
    return False


def is_login(text: str, lexicon: Lexicon) -> bool:
    """Match an initial followed by a surname, such as jsmith."""
    return len(text) > 3 and text.islower() and text[1:] in lexicon.surnames and text not in lexicon.non_names


def are_names_with_initials(texts: list[str], lexicon: Lexicon) -> bool:
    """Match Smith J or HJ Weber. Labels such as Ward C and Ward D repeat their word, so unique words are counted."""
    words = []
    for text in texts:
        tokens = TOKEN_PATTERN.findall(text)
        other_tokens = [token for token in tokens if not (len(token) <= 2 and token.isalpha() and token.isupper())]
        if len(other_tokens) == 1 < len(tokens):
            words.append(fold_text(other_tokens[0]))
    names = {word for word in words if word in lexicon.surnames or word in lexicon.given_names}
    if len(words) < 0.8 * len(texts) or len(names) < max(3, 0.6 * len(set(words))):
        return False
    return len(names - lexicon.non_names) >= 0.4 * len(names)


def classify_names(header: list[str], texts: list[str]) -> Literal["name", "ambiguous", "other"]:
    """Classify a column by its header and its most frequent unique `texts`."""
    if np.mean([bool(re.search(r"[^\W\d_]{2}|[\u0900-\u0e7f]", text)) for text in texts]) < 0.5:
        return "other"
    if len({text.rstrip("0123456789") for text in texts}) == 1 < len(texts) and not is_person_header(header):
        return "other"  # one label with several numbers, such as PAL0708 and PAL0809
    lexicon, count = load_lexicon(), len(texts)
    is_small_set = count <= MAX_CATEGORY_COUNT
    is_name, is_other, is_full_name = np.array([match_name(text, lexicon) for text in texts]).T
    is_name_only, is_unlisted = is_name & ~is_other, ~is_name & ~is_other
    name_fraction, other_fraction = is_name_only.mean(), (is_other & ~is_name).mean()
    full_name_fraction = (is_name_only & is_full_name).mean()
    has_several_words = np.array([" " in text.strip() for text in texts])
    is_capitalized = np.array([not text[:1].islower() for text in texts])
    common_name_fraction = np.mean([fold_text(text) in lexicon.common_given_names for text in texts])
    proper_phrase_fraction = (has_several_words & is_capitalized & ~is_other).mean()

    if is_non_person_header(header):  # Brands, schools and stations are often named after people.
        return "ambiguous" if full_name_fraction >= 0.75 and count >= 3 else "other"
    if are_names_with_initials(texts, lexicon):
        return "name"
    # The lists have few Thai names, but Thai has no spaces between words, except between given name and surname.
    if name_fraction < 0.65 and np.mean([bool(THAI_FULL_NAME.fullmatch(text.strip())) for text in texts]) >= 0.8:
        return "name" if is_person_header(header) or not is_small_set else "ambiguous"
    if is_person_header(header):
        has_specific_header = not NAME_WORDS.isdisjoint(header) and not GENERIC_NAME_WORDS.issuperset(header)
        login_fraction = np.mean([is_login(text, lexicon) for text in texts])
        if max(name_fraction, login_fraction) >= 0.4 or full_name_fraction >= 0.25:
            return "name"
        if is_name.mean() >= 0.7 and (
            name_fraction > other_fraction or common_name_fraction >= 0.6 or has_specific_header
        ):
            return "name"
        if other_fraction < 0.4 and not is_small_set:
            return "name"
        return "ambiguous" if proper_phrase_fraction >= 0.8 else "other"
    has_full_names = full_name_fraction >= 0.4 and name_fraction > other_fraction
    if has_full_names or (proper_phrase_fraction >= 0.7 and name_fraction >= (0.6 if is_small_set else 0.3)):
        return "ambiguous" if is_small_set and name_fraction < 0.65 else "name"
    if count >= 3 and common_name_fraction >= 0.8 and is_name.all():
        if name_fraction >= 0.4:
            return "name"
        if name_fraction > 0 or all(fold_text(text) in lexicon.place_names for text in texts):
            return "ambiguous"
    # A single word matches the lists by chance, so several must match.
    if is_name_only.sum() < (3 if is_capitalized.mean() > 0.5 else 5):
        return "other"
    if is_name.mean() >= 0.8 and name_fraction >= 0.4 and other_fraction <= 0.15:
        return "name"
    has_name_majority = name_fraction >= 0.5 and (is_name | is_unlisted).mean() >= 0.9
    return "name" if has_name_majority and not is_small_set else "other"
