"""Infers which rows belong to one entity, such as a person: by a repeated id, or by recurring identifying values.

Cells are compared as codes: the index of a cell among its column's unique values, or −1 if it is missing.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from flowzoo.codecs.table.codec import EntityKey
from flowzoo.codecs.table.date_formats import SECONDS_PER_DAY
from flowzoo.codecs.table.entity_counts import Entities, combine_codes, mark_first_occurrences
from flowzoo.modalities.table.schema.headers import (
    NON_PERSON_WORDS,
    PERSON_ROLE_WORDS,
    POSTAL_WORDS,
    split_words,
    tokenize_header,
)

SAMPLE_SIZE, MAX_PAIRS, MAX_PAIRS_PER_GROUP = 20_000, 2000, 4
MAX_SEED_COLUMNS, MAX_COMBINED_SEED_COLUMNS = 40, 7
MIN_ENTITY_COUNT = 20  # below this count, groups without personal attributes are categories
MAX_VALUES_PER_ENTITY = 5  # distinct values of a static column within one entity
MIN_LIFT = 1.25  # with a lower lift, a seed is considered to recur by chance
MAX_FALSE_LINK_RATE = 0.01  # the probability that an entity agrees with any other in a linking key
MIN_KAPPA = 0.6  # the agreement beyond chance, within a group, from which a column is static
MIN_FUNCTION_KAPPA = 0.95  # the kappa from which a column is a function of the columns that form the groups
MIN_BIRTH_DATE_RANGE = 20 * 365 * SECONDS_PER_DAY
MAX_COLLISION_RATE = 0.1  # the probability that two rows agree, up to which a column is selective
BIRTH_WORDS = split_words(
    "bday birth birthdate birthday born dateofbirth dob doğum geboortedatum geburtsdatum nacimiento naissance "
    "nascimento nascita urodzenia рождения 出生日期 生年月日 생년월일"
)
PERSONAL_WORDS = BIRTH_WORDS | split_words(
    "age alter âge edad ethnicity età gender geschlecht geslacht idade marital race sesso sex sexe sexo возраст пол "
    "年齢 年龄 性別 性别 성별"
)
AGGREGATE_WORDS = split_words("average avg mean median pct percent population rate ratio share")
PERSON_SUBJECTS = PERSON_ROLE_WORDS | split_words("account card household individual subject")
NON_PERSON_SUBJECTS = NON_PERSON_WORDS | split_words(
    "airport article asset factory flight hotel index isin merchant outlet plant postal postcode restaurant route "
    "shop sku stock supplier symbol ticker vendor warehouse zip zipcode"
)
KEY_SUFFIX_WORDS = split_words("code id key name no nr number")


@dataclass(frozen=True)
class CodedColumn:
    """A column whose cells are replaced by codes."""

    name: str
    kind: str  # "drop" if the column is not modeled
    codes: np.ndarray
    values: np.ndarray | None = None  # the parsed values of a number or date column

    @cached_property
    def header(self) -> list[str]:
        """The normalized words of the column name."""
        return tokenize_header(self.name)

    @cached_property
    def cardinality(self) -> int:
        """The number of distinct non-missing values."""
        return int((np.bincount(self.codes + 1)[1:] > 0).sum())

    @cached_property
    def collision_rate(self) -> float:
        """The probability that two non-missing cells are equal."""
        return compute_collision_rate(self.codes)

    @property
    def is_selective(self) -> bool:
        """Whether two rows rarely agree in this column by chance."""
        return self.collision_rate <= MAX_COLLISION_RATE or self.is_birth_date

    @property
    def is_personal(self) -> bool:
        """Whether the header names a personal attribute, and no aggregate of one."""
        return not PERSONAL_WORDS.isdisjoint(self.header) and AGGREGATE_WORDS.isdisjoint(self.header)

    @property
    def is_birth_date(self) -> bool:
        """Whether this is a date column whose header refers to birth."""
        return self.kind == "date" and not BIRTH_WORDS.isdisjoint(self.header)

    @property
    def subject(self) -> str:
        """The header word that names what the column identifies: `store` for `store_id`."""
        return next((word for word in reversed(self.header) if word not in KEY_SUFFIX_WORDS), "")

    @property
    def identifies_person(self) -> bool:
        """Whether the kind or the header indicates that the values identify people."""
        return self.kind in ("name", "email") or self.subject in PERSON_SUBJECTS

    @property
    def identifies_non_person(self) -> bool:
        """Whether the header names a subject that is not a person, such as a store."""
        return not self.identifies_person and self.subject in NON_PERSON_SUBJECTS

    def select_rows(self, rows: np.ndarray) -> "CodedColumn":
        """Return the column restricted to `rows`."""
        return CodedColumn(self.name, self.kind, self.codes[rows], None if self.values is None else self.values[rows])


def compute_collision_rate(codes: np.ndarray) -> float:
    """Return the probability that two different rows, neither of them missing, have the same code."""
    counts = np.bincount(codes + 1)[1:].astype(float)
    return float((counts * (counts - 1)).sum() / (counts.sum() * (counts.sum() - 1))) if counts.sum() > 1 else 1.0


def compute_lift(columns: Sequence[CodedColumn]) -> float:
    """Return how many times more often two rows agree in all `columns` than they would if those were independent."""
    is_complete = np.all([column.codes >= 0 for column in columns], axis=0)
    combined = combine_codes(*(column.codes[is_complete] for column in columns))
    return compute_collision_rate(combined) / math.prod(column.collision_rate for column in columns)


def find_row_pairs(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Pair each row with the next one that has the same codes, none of them missing."""
    rows = np.flatnonzero(np.all([codes >= 0 for codes in columns], axis=0))
    keys = np.zeros(len(rows), np.uint64)
    for codes in columns:  # a polynomial hash modulo 2⁶⁴
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + codes[rows].astype(np.uint64)
    order = keys.argsort(kind="stable")
    is_pair = np.diff(keys[order]) == 0
    return rows[order[:-1][is_pair]], rows[order[1:][is_pair]]


def find_static_columns(
    pairs: tuple[np.ndarray, np.ndarray], columns: Sequence[CodedColumn], min_kappa: float = MIN_KAPPA
) -> list[CodedColumn]:
    """Return the columns in which the paired rows agree far more often than arbitrary rows do."""
    # The pairs of a group form a chain. Only its first pairs count, so that no large group dominates.
    positions = np.arange(len(pairs[0]))
    chain_starts = np.maximum.accumulate(np.where(pairs[0] != np.roll(pairs[1], 1), positions, 0))
    pair_indices = np.flatnonzero(positions - chain_starts < MAX_PAIRS_PER_GROUP)
    first_rows, second_rows = (rows[pair_indices[:: len(pair_indices) // MAX_PAIRS + 1]] for rows in pairs)
    static_columns = []
    for column in columns:
        first, second, chance = column.codes[first_rows], column.codes[second_rows], column.collision_rate
        comparable_count = np.count_nonzero((first >= 0) & (second >= 0))
        if chance < 1 and comparable_count >= max(len(first_rows) / 10, 1):
            agreement = np.count_nonzero((first == second) & (first >= 0)) / comparable_count
            static_columns += [column] if agreement - chance >= min_kappa * (1 - chance) else []
    return static_columns


def determines_columns(sources: Sequence[CodedColumn], targets: Sequence[CodedColumn]) -> bool:
    """Return whether every selective column of `targets` is a function of `sources`."""
    selective = [column for column in targets if column.is_selective]
    pairs = find_row_pairs([column.codes for column in sources])
    return len(find_static_columns(pairs, selective, MIN_FUNCTION_KAPPA)) == len(selective)


def is_monotonic_pair(first: CodedColumn, second: CodedColumn) -> bool:
    """Return whether two numeric columns have a rank correlation near 1 or -1."""
    if first.values is None or second.values is None:
        return False
    pairs = pd.DataFrame({"first": first.values, "second": second.values})[:MAX_PAIRS]
    return bool(abs(pairs.corr("spearman").iloc[0, 1]) > 0.95)


def drop_derived_columns(columns: Sequence[CodedColumn], group_count: int) -> list[CodedColumn]:
    """Drop the columns derived from another, by a unit conversion or a lookup by a value that many groups share."""
    independent: list[CodedColumn] = []
    for column in sorted(columns, key=lambda column: -column.cardinality):
        sources = (source for source in independent if source.cardinality < group_count / 2)
        is_lookup = any(find_static_columns(find_row_pairs([source.codes]), [column]) for source in sources)
        if not (
            column.is_selective and (is_lookup or any(is_monotonic_pair(column, source) for source in independent))
        ):
            independent.append(column)
    return independent


def has_personal_profile(static_columns: Sequence[CodedColumn]) -> bool:
    """Return whether the static columns include a demographic attribute, and a selective one."""
    attributes = [column for column in static_columns if column.kind != "name"]
    return any(column.is_personal for column in attributes) and any(column.is_selective for column in attributes)


def is_calendar(column: CodedColumn) -> bool:
    """Return whether a column holds evenly spaced dates, as the time axis of a panel does."""
    if column.kind != "date" or column.values is None:
        return False
    spacings = np.diff(np.unique(column.values[~np.isnan(column.values)]))
    return bool(len(spacings) and (spacings <= 1.15 * spacings.min()).mean() > 0.5)


def has_birth_date_range(column: CodedColumn) -> bool:
    """Return whether `column` holds dates that span at least MIN_BIRTH_DATE_RANGE."""
    values = column.values
    return column.kind == "date" and values is not None and np.ptp(values[~np.isnan(values)]) >= MIN_BIRTH_DATE_RANGE


def describes_non_persons(static_columns: Sequence[CodedColumn], group_count: int) -> bool:
    """Return whether each group is a non-person, such as a store, even if it has an age or a manager's name."""
    has_non_person_key = any(
        column.identifies_non_person and column.subject not in POSTAL_WORDS and column.cardinality >= 0.95 * group_count
        for column in static_columns
    )
    personal_columns = [column for column in static_columns if column.is_personal]
    return (
        has_non_person_key
        and len(personal_columns) < 2
        and not any(column.is_birth_date for column in personal_columns)
    )


def has_distinct_groups(static_columns: Sequence[CodedColumn]) -> bool:
    """Return whether two selective columns distinguish the groups of equal rows from each other.

    Rows also recur where many have the same default values, such as zero durations, and those are not entities.
    """
    first_rows = np.setdiff1d(*find_row_pairs([column.codes for column in static_columns]))

    def is_distinguishing(column: CodedColumn) -> bool:
        if len(first_rows) > 1:
            return column.select_rows(first_rows).is_selective
        # A single group has no other to differ from. Its values are defaults if they are zero or bound their column.
        values = column.values
        return values is None or not np.isin(values[first_rows], [0, np.nanmin(values), np.nanmax(values)]).any()

    return sum(column.is_selective and is_distinguishing(column) for column in static_columns) >= 2


def is_identifying(static_columns: Sequence[CodedColumn], group_count: int) -> bool:
    """Return whether the static columns describe people, and not a lookup table of stores, products or days."""
    if describes_non_persons(static_columns, group_count):
        return False
    independent = drop_derived_columns(static_columns, group_count)
    selective_count = sum(column.is_selective for column in independent)
    if any(column.is_birth_date for column in independent):
        return selective_count >= 2 or sum(column.is_personal for column in independent) >= 2
    keys = [column for column in static_columns if column.cardinality >= group_count / 2]
    if has_personal_profile(independent) or any(column.kind in ("name", "email") for column in independent):
        return selective_count >= 2
    # The birth dates of many people are evenly spaced too, but they determine no other column.
    is_lookup = any(
        key.identifies_non_person
        or key.kind == "category"
        or (is_calendar(key) and determines_columns([key], independent))
        for key in keys
    )
    min_group_count = MIN_ENTITY_COUNT // 2 if any(map(has_birth_date_range, independent)) else MIN_ENTITY_COUNT
    if is_lookup or group_count < min_group_count or selective_count < 2 or len(independent) < 3:
        return False
    return has_distinct_groups(static_columns)


def iterate_seeds(columns: Sequence[CodedColumn]) -> Iterator[tuple[CodedColumn, ...]]:
    """Yield the sets of one to three columns by which rows are paired, smaller sets first."""
    repeated_columns = [column for column in columns if 0 < column.collision_rate < 1]
    ranked_columns = sorted(repeated_columns, key=lambda column: (not column.is_personal, column.collision_rate))
    yield from ((column,) for column in ranked_columns[:MAX_SEED_COLUMNS] if column.is_selective)
    for size in (2, 3):
        yield from combinations(ranked_columns[:MAX_COMBINED_SEED_COLUMNS], size)


def find_recurring_combination(columns: Sequence[CodedColumn]) -> list[CodedColumn]:
    """Find identifying columns whose values recur together, or return none.

    Rows that agree in a seed's columns are the same entity if they also agree in a further selective column.
    """
    # Shuffled, because neighbors in a sorted file agree in more than the seed.
    rows = np.random.RandomState(0).permutation(len(columns[0].codes))[:SAMPLE_SIZE]
    columns = [column.select_rows(rows) for column in columns]
    closures: dict[frozenset[str], frozenset[str]] = {}  # the static columns of each seed
    is_valid_key: dict[frozenset[str], bool] = {}
    for seed in iterate_seeds(columns):
        pairs, seed_names = find_row_pairs([column.codes for column in seed]), frozenset(c.name for c in seed)
        if len(pairs[0]) < 4:
            continue
        static_columns = find_static_columns(pairs, columns)
        names = closures[seed_names] = frozenset(column.name for column in static_columns)
        implied_names = seed_names.union(*(closure for subset, closure in closures.items() if subset < seed_names))
        evidence_columns = [column for column in static_columns if column.name not in implied_names]
        if not any(column.is_selective or seed[0].is_birth_date for column in evidence_columns):
            continue
        if len(seed) > 1 and compute_lift(seed) < MIN_LIFT:
            # The seed recurs by chance. Computed columns always agree then, unlike those of a household's members.
            if determines_columns(seed, evidence_columns):
                is_valid_key[names] = False
        elif names not in is_valid_key:
            is_valid_key[names] = is_identifying(static_columns, len(rows) - len(pairs[0]))
    candidates = [
        [column for column in columns if column.name in names] for names, valid in is_valid_key.items() if valid
    ]
    candidates = [candidate for candidate in candidates if has_personal_profile(candidate)] or candidates
    pair_counts = [len(find_row_pairs([column.codes for column in candidate])[0]) for candidate in candidates]
    # A subset of the static columns has a few more pairs, by chance, and would leave the other columns unswapped.
    ranks = [
        (count >= 0.8 * max(pair_counts), len(candidate), count)
        for candidate, count in zip(candidates, pair_counts, strict=True)
    ]
    return candidates[ranks.index(max(ranks))] if candidates else []


@dataclass(frozen=True)
class IdCandidate:
    """A column that may identify entities, and the columns that are static given its value."""

    column: CodedColumn
    static_columns: list[CodedColumn]

    @classmethod
    def fit(cls, column: CodedColumn, columns: Sequence[CodedColumn]) -> "IdCandidate":
        others = [other for other in columns if other is not column]
        return cls(column, find_static_columns(find_row_pairs([column.codes]), others))

    @property
    def has_profile(self) -> bool:
        """Whether the id repeats, and its static columns describe a person."""
        is_person_id = self.column.identifies_person and (self.column.kind == "id" or self.column.header[-1] == "id")
        has_demographics = is_person_id and any(column.is_personal for column in self.static_columns)
        return (has_demographics or has_personal_profile(self.static_columns)) and self.column.collision_rate > 0

    @property
    def key(self) -> EntityKey:
        return EntityKey(self.column.name, [column.name for column in self.static_columns])

    def compute_priority(self) -> tuple[bool, bool, float]:
        """Among people prefer the finest grouping (a patient to a doctor); among others the one that repeats most."""
        column = self.column
        granularity = column.cardinality * (1.25 if column.kind == "id" else 1)
        return self.has_profile, column.identifies_person, granularity if column.identifies_person else -granularity


def find_id_candidates(columns: Sequence[CodedColumn]) -> Iterator[IdCandidate]:
    """Yield the columns whose kind, header and static columns suggest an entity id."""
    for column in columns:
        is_pii = column.kind in ("id", "name", "email")
        is_labeled = column.kind in ("integer", "category", "code", "drop") and column.subject in PERSON_SUBJECTS
        if not (is_pii or is_labeled) or column.cardinality < 2:
            continue
        candidate = IdCandidate.fit(column, columns)
        is_high_cardinality = is_pii and column.cardinality >= MIN_ENTITY_COUNT and not column.identifies_non_person
        # Different people share a name, so a name needs another column that agrees.
        is_confirmed = column.kind != "name" or any(other.is_selective for other in candidate.static_columns)
        is_full_name = column.header[0] not in ("first", "given", "last", "middle", "surname")
        if column.collision_rate == 0:
            yield from [candidate] if column.identifies_person else []
        elif (column.identifies_non_person or column.kind == "name") and describes_non_persons(
            [column, *candidate.static_columns], column.cardinality
        ):
            continue
        elif candidate.has_profile or (is_high_cardinality and (is_confirmed or is_full_name)):
            yield candidate


def infer_entity_key(columns: Sequence[CodedColumn], id_name: str | None = None) -> EntityKey:
    """Return the key of the column `id_name`, or else of the best evidence for repeated entities."""
    if id_name is not None:
        return IdCandidate.fit(next(column for column in columns if column.name == id_name), columns).key
    best = max(find_id_candidates(columns), key=IdCandidate.compute_priority, default=None)
    if best and best.has_profile:
        return best.key
    has_repeated_id = best is not None and best.column.collision_rate > 0
    combination = find_recurring_combination([column for column in columns if column.kind != "drop"])
    if best and has_repeated_id and not has_personal_profile(combination):
        return best.key
    return EntityKey(None, [column.name for column in combination])


def iterate_linking_keys(columns: Sequence[np.ndarray], group_starts: np.ndarray) -> Iterator[Sequence[np.ndarray]]:
    """Yield the subsets of `columns`, with at most two omitted, in which different groups almost never agree."""
    group_count = len(group_starts)
    rates = np.array([compute_collision_rate(codes[group_starts]) for codes in columns])
    by_selectivity = rates.argsort(kind="stable")[:MAX_COMBINED_SEED_COLUMNS].tolist()
    for omitted_count in range(min(3, len(by_selectivity) - 1)):
        # Rows that differ in two columns need more evidence than one column with no collision among the groups.
        min_rate = MAX_FALSE_LINK_RATE * (10 if omitted_count == 2 else 1) / group_count
        for subset in map(list, combinations(by_selectivity, len(by_selectivity) - omitted_count)):
            codes = [columns[index] for index in subset]
            is_unique = rates[subset].clip(min_rate).prod() * group_count < MAX_FALSE_LINK_RATE
            # Correlated columns agree more often than the product of their rates predicts.
            if is_unique and len(find_row_pairs([column[group_starts] for column in codes])[0]) < 0.75 * group_count:
                yield codes


def mask_default_id(ids: np.ndarray, static_codes: Sequence[np.ndarray]) -> np.ndarray:
    """Treat the most frequent id as missing if many different profiles share it, as they share 0 or "guest"."""
    rows = ids == np.bincount(ids + 1, minlength=2)[1:].argmax()
    first_rows = mark_first_occurrences(ids)
    selective = [codes for codes in static_codes if compute_collision_rate(codes[first_rows]) <= MAX_COLLISION_RATE]
    is_default = bool(selective) and all(len(np.unique(codes[rows])) > MAX_VALUES_PER_ENTITY for codes in selective)
    return np.where(rows, -1, ids) if is_default else ids


def assign_entities(key: EntityKey, codes: Mapping[str, np.ndarray]) -> Entities:
    """Return each row's entity index, or None if no entity has two rows. Columns absent from `codes` are skipped."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ids = codes.get(key.id_column) if key.id_column is not None else None
    static_codes = [codes[name] for name in key.static_columns if name in codes]
    if ids is None and len(static_codes) < 2:
        return None
    if ids is None:
        groups = combine_codes(*static_codes)
        groups[np.sum([column >= 0 for column in static_codes], axis=0) < 2] = -1
    else:
        groups = mask_default_id(ids, static_codes)
    pairs = [find_row_pairs([groups])]
    if static_codes and (ids is None or (groups < 0).any()):
        # Link the rows of an entity in which a static value has changed or is missing, and the rows without an id.
        group_starts = np.flatnonzero(mark_first_occurrences(groups))
        if len(group_starts) > 1:
            pairs += map(find_row_pairs, iterate_linking_keys(static_codes, group_starts))
    sources, targets = (np.concatenate(side) for side in zip(*pairs, strict=True))
    if not len(sources):
        return None
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(len(groups),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)
