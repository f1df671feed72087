"""Copy a run's model into the package as a zoo entry: python -m tools.ship_model RUN NAME "RECIPE"."""

import sys

from flowzoo.models.directory import write_model_directory
from flowzoo.models.redaction import redact_local_paths
from flowzoo.zoo.catalog import SHIPPED_DIRECTORY, ZOO
from flowzoo.zoo.reading import read_state

if __name__ == "__main__":
    run, name, recipe = sys.argv[1:]
    write_model_directory(
        redact_local_paths(read_state(run)) | ZOO[name].metadata | {"recipe": recipe}, SHIPPED_DIRECTORY / name
    )
