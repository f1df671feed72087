"""Detection of names, ids and free text."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from flowzoo import FlowzooError, TableData
from tests.support.tables import fit_text_column, infer_column_kinds, sample_random_rows

ROW_COUNT = 150
RNG = np.random.default_rng(0)
TIMES = pd.Timestamp("2023-01-01") + pd.to_timedelta(RNG.integers(0, 365 * 24 * 60, ROW_COUNT), "min")


def fit_frequent_values(header, values):
    return fit_text_column(header, values.split("|") * 12)


def append_luhn_digit(number):
    digits = [int(digit) for digit in reversed(str(number))]
    checksum = sum(sum(divmod(2 * digit, 10)) for digit in digits[::2]) + sum(digits[1::2])
    return f"{number}{-checksum % 10}"


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("a", [f"555-01{i:02}" for i in range(10)]),
        ("a", [f"+44 20 7946 0{i:03}" for i in range(10)]),
        ("a", [4_155_550_101 + 37 * i for i in range(10)]),
        ("account", [10_001 + 13 * i for i in range(40)]),
        ("a", [f"DE8937040044053201{i:04}" for i in range(10)]),
        ("a", [f"10.0.0.{i}" for i in range(10)]),
        ("a", ["Mary Okafor", "John Lindqvist", "Priya Raman", "Xochitl Vega"]),
        ("surname", ["Okafor", "Lindqvist", "Raman", "Vega"]),
        ("doctor", ["Tove Okafor", "Uma Lindqvist"]),
        ("CUSTID", [104_729 + 7919 * i for i in range(30)]),
        ("Account Number (main)", [204_729 + 7919 * i for i in range(30)]),
        ("Store Manager Name", ["Tove Okafor", "Uma Lindqvist"]),
        ("Assigned To", ["tokafor", "ulindqvist", "dbrennan", "kmoss", "jvega", "rraman", "lwu"]),
        (
            "x",
            [
                f"{first} {last}"
                for first in ("Tove", "Uma", "Dmitri", "Xo", "Ife")
                for last in ("Moss", "Vega", "Wu", "Eze")
            ],
        ),
        ("Address Line 1", ["12 Elm Road", "9 Oak Lane"]),
        ("notes", ["Mary Okafor called twice today", "asked for Dr Lindqvist again"]),
    ],
)
def test_frequent_pii_values_are_not_stored_or_generated(name, cells):
    frame = pd.DataFrame({name: cells * 12, "b": np.arange(12 * len(cells)) % 3})
    data = TableData(frame)
    exposed_text = (
        json.dumps(data.space.codec.get_config()) + str(data.format_details()) + sample_random_rows(frame).to_csv()
    )
    assert not [cell for cell in cells if re.search(rf"{re.escape(str(cell))}(?!\d)", exposed_text)]


def test_amounts_and_short_codes_are_not_classified_as_ids():
    rng = np.random.default_rng(0)
    columns = {
        "account_balance": rng.integers(10**6, 10**7, 500),
        "weight": rng.permutation(500) * 37 + 100_000,
        "Age of Patient": rng.integers(1, 99, 500),
        "platelets": rng.integers(150_000, 450_000, 500),
        "Title": rng.choice(["Mr", "Mrs", "Dr"], 500),
        "Dept Name": rng.choice(["HR", "IT"], 500),
        "Paid by": rng.choice(["Credit Card", "Bank Transfer"], 500),
        "quarter": rng.choice([f"{year}-Q{q}" for year in range(2015, 2024) for q in range(1, 5)], 500),
        "store_id": rng.integers(1, 9, 500),
        "card": rng.choice(["visa", "amex"], 500),
        "product_name": rng.choice(["Blue Mug", "Red Pen"], 500),
        "bracket": rng.choice(["10000-19999", "20000-29999"], 500),
    }
    assert set(infer_column_kinds(pd.DataFrame(columns)).values()) == {"integer", "category"}


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("x", "Jörg Achterberg|Wiebke Sandkuhl|Torben Meinecke|Silke Overbeck"),
        ("x", "José García López|María del Carmen Ruiz|Javier Etxeberria"),
        ("x", "DUPONT Camille|LEFEBVRE Hugo|MARCHAND Inès|ROUSSEL Théo"),
        ("x", "Kowalski, Piotr|Nowak, Agnieszka|Wójcik, Tomasz"),
        ("x", "Nguyễn Văn An|Trần Thị Bình|Lê Hoàng Nam|Phạm Minh Tuấn"),
        ("x", "Priya Venkatesan|Rahul Deshmukh|Chinedu Okonkwo|Ayşe Yılmaz"),
        ("x", "john smith|mary jones|peter novak"),
        ("x", "Mark Brown|Grace Young|Susan Miller|Bill Green|Kevin White"),
        ("x", "Dr. Okafor|Dr. Patel|Dr. Schneider"),
        ("x", "J. Smith|A. Kowalski|M. Rossi|K. Tanaka"),
        ("x", "Jennifer|Michael|Sarah|David|Jessica|Robert"),
        ("x", "Морозов Пётр|Волкова Анна|Зайцев Игорь Олегович"),
        ("x", "周建华|孙丽萍|吴志刚|郑敏"),
        ("x", "佐藤 太郎|鈴木 花子|高橋 健一|渡辺 由美"),
        ("x", "山田太郎|中村美咲|小林翔太"),
        ("x", "김민준|이서연|박지훈|최수빈"),
        ("x", "محمد الأحمد|فاطمة الزهراء|خالد العتيبي"),
        ("x", "राहुल शर्मा|प्रिया वर्मा|अमित गुप्ता"),
        ("x", "Γιώργος Παπαδόπουλος|Μαρία Νικολάου|Ελένη Γεωργίου"),
        ("x", "דוד כהן|שרה לוי|משה מזרחי"),
        ("x", "Smith J|Patel R|Nguyen T|Garcia M|Brown K"),
        ("x", "J Smith|R Patel|T Nguyen|M Garcia"),
        ("x", "Müller HJ|Schneider AK|Fischer TM|Weber KL"),
        ("x", "JohnSmith|MaryJones|PeterNovak"),
        ("team_lead", "Sarah Connor|Miles Dyson|Kyle Reese"),
        ("first_name", "Charlotte|Austin|Victoria|Florence"),
        ("Nachname", "Müller|Fischer|Weber"),
        ("doctor", "Smith|Patel|Garcia"),
    ],
)
def test_names_are_detected_from_values(header, values):
    assert fit_frequent_values(header, values).kind == "name"


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("x", "Charlotte|Austin|Madison|Denver|Dallas|Boston"),
        ("x", "San Jose|Santa Clara|Ann Arbor|St Paul|Los Angeles"),
        ("x", "Jordan|Georgia|Chad|India|France|Kenya"),
        ("x", "Amber|Ruby|Violet|Olive|Rose|Navy"),
        ("x", "April|May|June|August"),
        ("x", "Ford|Toyota|Honda|Suzuki|Mercedes|Ferrari"),
        ("x", "Dark Brown|Royal Blue|Forest Green|Rose Gold"),
        ("x", "White|Black|Asian|Hispanic"),
        ("x", "Klein|Mittel|Groß"),
        ("x", "北京|上海|金华|马鞍山|广州"),
        ("x", "高中|本科|硕士|博士"),
        ("x", "白色|黄色|金色|红色"),
        ("x", "现金|支付宝|微信支付|银行卡"),
        ("x", "서울|부산|강원도|경기도"),
        ("x", "Москва|Владимир|Нижний Новгород"),
        ("x", "東京|大阪|山口|福島|宮崎"),
        ("x", "高级|中级|初级"),
        ("x", "Tiền mặt|Chuyển khoản|Thẻ tín dụng"),
        ("name", "Apple|Banana|Cherry|Mango"),
        ("product", "Billy|Malm|Ivar|Kallax|Oliver"),
        ("brand", "Calvin Klein|Hugo Boss|Nike|Adidas"),
        ("station", "Victoria|Kings Cross|Waterloo"),
        ("name", "setosa|versicolor|virginica"),
        ("x", "Hall A|Hall B|Ward C|Ward D"),
        ("x", "Portland OR|Austin TX|Dallas TX|Boston MA"),
        ("name", "Basic Plan|Premium Plan|Family Plan"),
        ("test_name", "glucose|sodium"),
        ("customer", "new|returning"),
        ("payer", "Medicare|Medicaid|Aetna|Cigna|Humana|Self-pay|BCBS"),
        ("provider", "Blue Cross|United Healthcare|Kaiser Permanente"),
        ("owner", "First Owner|Second Owner|Third Owner"),
        ("ship_to", "DE|FR|IT|ES|PL|NL|GB|US"),
        ("comment", "very good|so so|very bad"),
        ("notes", "paid late|paid on time"),
        ("answer", "I agree with this statement most of the time|I do not agree with this statement at all"),
        ("address", "urban|rural"),
        ("phone", "yes|no"),
        ("product_id", "P10001|P10002|P10003"),
    ],
)
def test_frequent_non_names_are_categories_under_any_header(header, values):
    column = fit_frequent_values(header, values)
    assert column.kind == "category" and column.levels == sorted(values.split("|"))


@pytest.mark.parametrize(
    ("header", "values"),
    [("school", "Thomas Jefferson|Abraham Lincoln|Benjamin Franklin"), ("x", "Charlotte|Austin|Victoria|Madison")],
)
def test_ambiguous_names_raise_with_column_and_override(header, values):
    with pytest.raises(FlowzooError, match=rf"data\.columns\.{header}=name.*data\.columns\.{header}=category"):
        fit_frequent_values(header, values)
    assert fit_text_column(header, values.split("|") * 12, kind="category").kind == "category"


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("x", RNG.integers(10**10, 10**11, ROW_COUNT), "integer"),
        ("x", RNG.integers(10**9, 10**10, ROW_COUNT), "integer"),
        ("x", RNG.integers(10**7, 10**8, ROW_COUNT), "integer"),
        ("x", RNG.integers(10**12, 10**13, ROW_COUNT), "integer"),
        ("x", TIMES.as_unit("s").asi8, "integer"),
        ("x", TIMES.as_unit("ms").asi8[:30].repeat(5), "integer"),
        ("staff", RNG.integers(1, 200, ROW_COUNT), "integer"),
        ("x", [append_luhn_digit(number) for number in RNG.integers(4 * 10**11, 6 * 10**11, ROW_COUNT)], "id"),
        ("x", RNG.integers(10**17, 4 * 10**17, ROW_COUNT), "id"),
        ("x", RNG.integers(13 * 10**9, 19 * 10**9, ROW_COUNT), "id"),
        ("x", [f"{a}{b}" for a, b in RNG.integers([201, 2 * 10**6], [990, 10**7], (ROW_COUNT, 2))], "id"),
        ("x", [f"0171{number}" for number in RNG.integers(10**6, 10**7, ROW_COUNT)], "id"),
        ("teléfono", RNG.integers(6 * 10**8, 7 * 10**8, ROW_COUNT), "id"),
        ("Kontonummer", RNG.integers(10**7, 10**8, ROW_COUNT), "id"),
        ("número de cuenta", RNG.integers(10**7, 10**8, ROW_COUNT), "id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_integers_are_ids_only_with_evidence(header, cells, expected):
    assert fit_text_column(header, cells).kind == expected


def test_unlisted_thai_full_names_are_detected():
    names = "สมชาย ใจดี|สุดา ทองคำ|วิชัย ศรีสุข|มาลี บุญมา"
    assert fit_frequent_values("patient", names).kind == "name"
    with pytest.raises(FlowzooError, match="may contain personal names"):
        fit_frequent_values("x", names)
    assert fit_frequent_values("x", "สีแดง|สีเขียว|สีน้ำเงิน").kind == "category"


@pytest.mark.parametrize("header", ["studyName", "STUDYNAME", "x"])
def test_numbered_labels_are_not_names(header):
    assert fit_frequent_values(header, "PAL0708|PAL0809|PAL0910").kind == "category"
