"""Keywords of column headers in common languages. They only adjust the evidence required from the values."""

import re

from flowzoo.modalities.table.schema.lexicon import fold_text


def split_words(text: str) -> frozenset[str]:
    """Return the set of the folded words in `text`."""
    return frozenset(fold_text(text).split())


PERSON_ROLE_WORDS = split_words(
    "actor advisor agent analyst applicant approver assignee athlete attending attorney author banker beneficiary "
    "borrower broker buyer caller candidate cardholder cashier child clerk client clinician coach consultant contact "
    "courier creator cust customer dentist director doctor donor driver emp employee engineer father guardian guest "
    "holder inspector instructor manager member mother nurse officer operator owner parent participant passenger "
    "patient payee payer person physician pilot player provider recipient recruiter rep reporter representative "
    "resident respondent reviewer salesperson seller sender spouse staff student subscriber supervisor surgeon "
    "teacher technician tenant therapist user worker "
    "arzt ansprechpartner benutzer kunde kunden mitarbeiter patienten schüler employé médecin utilisateur alumno "
    "cliente empleado médico paciente usuario vendedor funcionário dipendente paziente utente klant medewerker klient "
    "pacjent pracownik müşteri hasta врач клиент пациент сотрудник 客户 患者 员工 用户 顧客 担当者 社員 고객 환자"
)
ID_WORDS = split_words(
    "aadhaar guid iban id identifier ids imei mrn msisdn nhs nino passport phone sin ssn tel telefon telephone uid "
    "uuid bsn celular cnpj cpf curp dni handy nif pesel portable telefone telefono telefoon móvil cellulare "
    "инн паспорт снилс телефон 电话 手机 手机号 身份证 身份证号 账号 卡号 電話 電話番号 전화 전화번호 هاتف الهاتف"
)
POSSIBLE_ID_WORDS = split_words(
    "account acct badge card cc cell fax invoice ip key licence license mobile order pan pin policy serial "
    "karte karten konto carte compte cuenta tarjeta cartão conta conto rekening счет"
)
NUMBER_WORDS = split_words("code nbr no nr num number nummer numero номер ref reference")
STOP_WORDS = split_words("fk full home line main new old pk primary secondary work de del da do di du")
NAME_WORDS = split_words(
    "apellido apellidos forename fname lname login nachname name names nickname nom nombre prénom surname username "
    "vorname nome cognome sobrenome naam voornaam achternaam namn navn nimi imię nazwisko jméno soyad isim nama "
    "имя фамилия фио отчество піб όνομα 姓名 名字 姓 氏名 名前 이름 성명 اسم الاسم نام שם नाम ชื่อ"
)
NON_PERSON_WORDS = split_words(
    "airport area bank branch brand breed browser campaign category channel city class clinic color colour company "
    "country county course day department dept destination device diagnosis disease district drug event file flavor "
    "group hospital hurricane island item job language location machine make manufacturer medication metric model "
    "month neighborhood office origin plan procedure product program project province region role school segment "
    "sensor service site species sport state station status store storm study team test town type unit university "
    "variety warehouse zone farbe land marke ort produkt stadt couleur marque pays produit ville ciudad marca país "
    "producto cidade cor produto città colore paese prodotto stad город страна товар цвет 城市 国家 产品 品牌 颜色 "
    "地区 省份 都市 都道府県 商品 도시 지역"
)
FREE_TEXT_WORDS = split_words(
    "bio comment comments feedback message note notes remark remarks bemerkung kommentar notiz commentaire "
    "comentario comentarios observaciones комментарий 备注 備考"
)
ADDRESS_WORDS = split_words(
    "addr address street adresse anschrift straße rue calle dirección endereço indirizzo адрес 地址 住所"
)
POSTAL_WORDS = split_words("zip zipcode postal postcode pincode plz postleitzahl cep индекс 邮编 郵便番号")
CODE_WORDS = split_words("code codigo diag diagnosis dx icd version")
DATE_WORDS = split_words(
    "at birth birthday birthdate born created date deadline dob expiry hired joined on updated "
    "datum fecha дата 日期 日付"
)
POSSIBLE_DATE_WORDS = DATE_WORDS | split_words("closed data day due end left opened ordered shipped since start until")
MEASURE_WORDS = split_words(
    "age amount amt area asset at balance budget byte cap capital compensation cost count date day debt deposit "
    "distance duration easting elapsed epoch fee gain gdp gross hour income loss mileage month northing odometer of "
    "paid pay per pop population premium price profit reading revenue salarie salary sale second size spend sum time "
    "timestamp total ts turnover value view volume wage week weight worth year "
    "betrag einkommen gehalt preis saldo umsatz montant prix revenu salaire importe ingreso monto precio salario valor "
    "доход сумма цена 金额 收入 金額"
)
COMPOUND_STEMS = PERSON_ROLE_WORDS | NON_PERSON_WORDS | ID_WORDS | POSSIBLE_ID_WORDS | {"first", "last", "full"}


def tokenize_header(name: object) -> list[str]:
    """Split a header, including compounds such as CUSTOMERID, into folded words. Bracketed text is omitted."""
    text = fold_text(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)[(\[].*", " ", str(name)).replace("#", " number "))
    words: list[str] = []
    for word in re.findall(r"(?:[^\W\d_]|[\u0900-\u0e7f])+", text):
        parts = re.fullmatch("(.+?)(name|id|no|nr|nbr|num|number|nummer|姓名)", word)
        words += parts.groups() if parts and (parts[1] in COMPOUND_STEMS or parts[2] == "nummer") else [word]
    return [word for word in words if word not in STOP_WORDS] or [""]


def is_measure(header: list[str]) -> bool:
    """Return whether the header names an amount, a size or a time."""
    return any(word in MEASURE_WORDS or word.removesuffix("s") in MEASURE_WORDS for word in header)


def is_non_person_header(header: list[str]) -> bool:
    """Return True for `store_name` and `customer_city`, and False for `store_manager_name` and `team_lead`."""
    subjects = [word for word in header if word not in NAME_WORDS | NUMBER_WORDS | {"id", "description"}]
    return bool(subjects) and subjects[-1] in NON_PERSON_WORDS


def is_person_header(header: list[str]) -> bool:
    """Return whether the header refers to a person or to a person's name."""
    has_name_word = not NAME_WORDS.isdisjoint(header) or header in (["first"], ["last"])
    return not is_non_person_header(header) and (has_name_word or header[-1] in PERSON_ROLE_WORDS | {"by", "to"})
