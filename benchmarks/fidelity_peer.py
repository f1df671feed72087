"""torch-fidelity on two directories of `n` images: SAMPLES REAL WEIGHTS N. Prints the duration as JSON."""

import json
import sys
import time

import torch_fidelity

if __name__ == "__main__":
    samples, real, weights, n = sys.argv[1:]
    start_time = time.monotonic()
    torch_fidelity.calculate_metrics(
        input1=samples,
        input2=real,
        **dict.fromkeys(("fid", "kid", "isc", "prc", "save_cpu_ram"), True),
        **dict.fromkeys(("cuda", "cache", "verbose"), False),
        feature_extractor="inception-v3-compat",
        feature_extractor_weights_path=weights,
        kid_subset_size=min(int(n), 1000),
    )
    print(json.dumps({"seconds": time.monotonic() - start_time}))
