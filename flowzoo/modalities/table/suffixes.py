"""The file suffixes of tables. Matching a path against them does not import pandas."""

EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
ARROW_SUFFIXES = (".parquet", ".pq", ".feather", ".arrow")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat", *EXCEL_SUFFIXES, *ARROW_SUFFIXES)
