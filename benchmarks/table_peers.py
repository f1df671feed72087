"""Fit a peer with its defaults and write its samples. Prints the fit time and the rows per second as JSON.

It imports nothing of flowzoo, since mostlyai-engine needs a separate environment.
"""

import argparse
import json
import time
from pathlib import Path

import pandas as pd


def main(peer: str, train: Path, out: Path) -> None:
    table = pd.read_csv(train, parse_dates=["date"] if "date" in pd.read_csv(train, nrows=0) else None)
    if peer == "argn":
        from mostlyai.engine import TabularARGN

        model, arguments = TabularARGN(random_state=0), ()
    else:
        import ctgan

        categories = list(table.select_dtypes(exclude="number"))
        table[categories] = table[categories].fillna("")  # Neither takes missing values.
        model, arguments = {"ctgan": ctgan.CTGAN, "tvae": ctgan.TVAE}[peer](), (categories,)
        model.set_random_state(0)
    start_time = time.monotonic()
    model.fit(table, *arguments)
    fitted = time.monotonic()
    samples = model.sample(len(table))
    sampled = time.monotonic()
    model.sample(100_000)
    throughputs = len(table) / (sampled - fitted), 100_000 / (time.monotonic() - sampled)
    samples.to_csv(out, index=False)
    print(json.dumps({"fit": fitted - start_time, "rows_per_second": max(throughputs)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["argn", "ctgan", "tvae"])
    parser.add_argument("train", type=Path)
    parser.add_argument("out", type=Path)
    main(**vars(parser.parse_args()))
