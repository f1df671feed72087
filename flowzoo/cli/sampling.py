"""`flowzoo sample`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from flowzoo.cli.options import (
    GuidanceOption,
    ModelArgument,
    OverwriteOption,
    PluginsOption,
    ScorerOption,
    SeedOption,
    SolverOption,
    StepsOption,
)
from flowzoo.utils.logs import logger


def sample_model(
    model: ModelArgument,
    out: Annotated[Path, Option(help="A directory for PNG files, a .png grid, .npz, .npy, .csv, .parquet or .xlsx.")],
    n: Annotated[int, Option("-n", min=1, help="Number of samples.")] = 64,
    seed: SeedOption = 0,
    steps: StepsOption = None,
    solver: SolverOption = None,
    guidance: GuidanceOption = None,
    label: Annotated[str | None, Option(help="A class label. Default: the training data's distribution.")] = None,
    condition: Annotated[Path | None, Option(help="An .npy file with one continuous condition, or n.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="COLUMN=VALUE", help="Tables: sample only rows with this value.")
    ] = None,
    prompt: Annotated[list[str] | None, Option(help="A text prompt. Samples cycle through several.")] = None,
    scorer: ScorerOption = None,
    steer: Annotated[float | None, Option(help="Strength of the scorer's guidance toward the prompt.")] = None,
    best_of: Annotated[int | None, Option(min=1, help="Keep the highest-scoring of this many candidates.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Number of samples per batch.")] = None,
    precision: Annotated[str, Option(help="The network's precision: 32 or bf16.")] = "32",
    overwrite: OverwriteOption = False,
    plugins: PluginsOption = None,
) -> None:
    """Generate samples from a model."""
    from flowzoo.runs.sample import sample_to_path
    from flowzoo.zoo.resolve import load

    sample_to_path(
        out,
        load(model).with_sampling_config(solver, steps, guidance).with_precision(precision),
        n,
        seed=seed,
        label=label,
        condition=condition,
        where=where or [],
        inputs=[model, *(plugins or [])],
        overwrite=overwrite,
        prompt=prompt or None,
        scorer=scorer,
        steer=steer,
        best_of=best_of,
        batch_size=batch_size,
    )
    logger.info(f"Wrote {n:,} samples to {out.expanduser()}")
