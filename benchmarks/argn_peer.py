"""TabularARGN as two commands: `fit CSV DIRECTORY` and `sample DIRECTORY CSV N`. Prints the duration as JSON."""

import json
import pickle
import sys
import time
from pathlib import Path

import pandas as pd
from mostlyai.engine import TabularARGN

if __name__ == "__main__":
    job, source, out, *count = sys.argv[1:]
    start_time = time.monotonic()
    if job == "fit":
        model = TabularARGN(random_state=0, workspace_dir=out).fit(pd.read_csv(source))
        seconds = time.monotonic() - start_time
        Path(out, "model.pickle").write_bytes(pickle.dumps(model))
    else:
        rows = pickle.loads(Path(source, "model.pickle").read_bytes()).sample(int(*count))
        seconds = time.monotonic() - start_time
        rows.to_csv(out, index=False)
    print(json.dumps({"seconds": seconds}))
