"""The recipe schema. `docs/recipes.md` is generated from the field descriptions."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from flowzoo.config.fields import NOT_BOOLEAN, Inheritance, StringFormat, StringList

MAX_BATCH_SIZE = 2**24
MIN_COUNT = 5  # the default of data.min_count
PositiveInt = Annotated[int, NOT_BOOLEAN, Field(ge=1)]
PositiveFloat = Annotated[float, NOT_BOOLEAN, Field(gt=0)]
UnitInterval = Annotated[float, NOT_BOOLEAN, Field(ge=0, le=1)]
ProperFraction = Annotated[float, NOT_BOOLEAN, Field(ge=0, lt=1)]
ColumnKind = Literal[
    "number",
    "integer",
    "category",
    "boolean",
    "code",
    "constant",
    "date",
    "day-first",
    "month-first",
    "id",
    "name",
    "email",
    "text",
    "drop",
]


class ConfigSection(BaseModel):
    """A mapping of validated keys. The docstring of each field is its description."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def list_annotated_keys(cls, *annotations: Inheritance | StringFormat) -> list[str]:
        """Return the names of the fields that have one of `annotations`."""
        return [name for name, field in cls.model_fields.items() if any(a in field.metadata for a in annotations)]


class ComponentConfig(ConfigSection):
    """A registry entry's name and, as the other keys, its options."""

    model_config = ConfigDict(extra="allow")

    name: str
    """A name in the registry."""

    @property
    def options(self) -> dict[str, Any]:
        """Every key except `name`."""
        return dict(self.model_extra or {})


class DataConfig(ConfigSection):
    """The `data` keys that all modalities share. A modality's subclass adds its keys, each with a default.

    `Recipe.data` has this class, with the modality's keys as extra fields, because the modality is unknown until
    the data or the parent model is opened.
    """

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    """A data set in the registry. By default it is inferred from `data.path`."""
    path: Annotated[str | None, StringFormat.PATH] = None
    """The training data: a directory, a zip file, an array or a table."""
    holdout: Annotated[ProperFraction | str | None, StringFormat.PATH, Inheritance.TEACHER] = None
    """The validation split: a path, or a fraction that is split off independently of `seed`. By default 10%, and at
    most 5,000 examples."""
    drop_worst: Annotated[ProperFraction | None, Inheritance.TEACHER] = None
    """Drop this fraction of the training examples: those with the lowest Data Shapley value."""
    values: Annotated[str | None, StringFormat.PATH, Inheritance.TEACHER] = None
    """A file of values for `drop_worst`, written by `flowzoo data value`. By default the values are computed."""

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of the DataModule."""
        return self.model_dump(exclude={"name", "drop_worst", "values"}, exclude_none=True)


class Train(ConfigSection):
    """The optimization settings: a recipe's `train` section, and the `train` argument of every `Method`."""

    steps: PositiveInt | None = None
    """The budget in steps. Set alone, it replaces the base recipe's budget."""
    minutes: PositiveFloat | None = None
    """The budget in minutes, likewise. With both, the run ends at the first limit. With neither, a run with a
    `teacher` takes about twice the teacher's training time, and at least two minutes."""
    plateau: Annotated[float, NOT_BOOLEAN, Field(gt=0, lt=1)] | None = None
    """An adaptive budget for tables: the learning rate decays once the last third of the steps has contributed less
    than this fraction of the total decrease in validation loss. `steps` or `minutes` replaces it."""
    batch_size: Annotated[PositiveInt, Field(le=MAX_BATCH_SIZE)] = 64
    """Examples per step, summed over all devices. With a `teacher`, the default is the teacher's batch size."""
    micro_batch: PositiveInt | None = None
    """The maximum number of examples per forward pass on one device. Gradients accumulate up to `batch_size`."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """`muon` trains linear layers and convolutions with Muon, and all other parameters with AdamW."""
    lr: PositiveFloat = 3e-3
    """The peak learning rate. With `init`, the default is lower above 500,000 trainable parameters."""
    layers: StringList | None = None
    """With `init`: train only the layers with these names. `*` is a wildcard."""
    lora: PositiveInt | None = None
    """With `init`: train adapters of this rank on all linear layers and convolutions, or on those in `layers`."""
    betas: tuple[ProperFraction, ProperFraction] = (0.9, 0.99)
    """AdamW's two decay rates. The first is also Muon's momentum."""
    weight_decay: Annotated[float, NOT_BOOLEAN, Field(ge=0)] = 0.0
    """Decoupled weight decay."""
    warmup: Annotated[int, NOT_BOOLEAN, Field(ge=0)] = 50
    """Learning-rate warmup steps, limited to 10% of the budget."""
    decay: UnitInterval = 0.5
    """The final fraction of the budget, over which the learning rate decays to zero."""
    clip: PositiveFloat | None = 1.0
    """The maximum gradient norm."""
    ema: ProperFraction = 0.999
    """The decay of the EMA weights, which warms up as (1 + step) / (10 + step)."""
    compile: bool | None = None
    """Flow matching: apply `torch.compile` to the network. Enabled by default on a CUDA GPU, for a budget of at least
    20,000 steps or eight minutes."""
    cuda_graph: bool | Literal["auto"] = False
    """Replay each step as one CUDA graph, on a single GPU. `auto` applies only to built-in methods and networks,
    because a replay runs no Python code; `true` also applies to plugins."""
    save_every: PositiveInt | None = None
    """Steps between checkpoints. By default after every 10% of the budget but at least ten steps apart, and every ten
    minutes."""
    keep: Annotated[int, NOT_BOOLEAN, Field(ge=0)] = 3
    """The number of `step-N.ckpt` files to keep."""

    @property
    def has_plateau_budget(self) -> bool:
        """Whether `plateau` is the budget in effect."""
        return bool(self.plateau) and not (self.steps or self.minutes)


class SampleConfig(ConfigSection):
    """The sampling defaults that are stored with the model."""

    solver: str | None = None
    """The saved flow's solver: `euler` (the default), `multistep`, `predictor-corrector` (the default for a table),
    `midpoint`, `heun`, `dopri5` or a plugin's."""
    steps: PositiveInt | None = None
    """The default number of solver steps: 32 for a flow and 1 for MeanFlow, unless set."""
    guidance: Annotated[float, NOT_BOOLEAN] | None = None
    """The default guidance scale: 1 (no guidance) unless set."""


class EvalConfig(ConfigSection):
    """The evaluation during training."""

    features: str | None = None
    """`inception`, `dinov2`, `pixels` (the raw values), or a timm name with an optional `@SIZE`.
    By default the teacher's or the init model's; otherwise `resnet18.a1_in1k@64`,
    or `pixels` for arrays and for images under 16 pixels. A network that the model is trained against is rejected,
    and as a default it is replaced by `vit_small_patch14_dinov2.lvd142m@56`."""
    weights: Annotated[str | None, StringFormat.PATH] = None
    """A local file with the feature network's weights."""
    n: Annotated[int, NOT_BOOLEAN, Field(ge=32)] | None = None
    """Samples per evaluation. By default the number that fits in 10% of the budget, and at most 2,048, or 5,000 on a
    CUDA GPU."""
    scorer: Annotated[str | None, StringFormat.MODEL] = None
    """For a text-conditional model: the contrastive model or CLIP that scores the agreement of samples and prompts."""
    every: PositiveInt | None = None
    """Steps between evaluations. By default up to ten evaluations are spread over the run."""
    precision: Literal[32, "bf16"] = 32
    """With `bf16`, the run's evaluations sample and extract features in mixed bfloat16, and resize images in batches
    on the device. `flowzoo eval` always uses the reference protocol."""


class Recipe(ConfigSection):
    """The complete configuration of a training run."""

    description: Annotated[str, StringFormat.TEXT] = ""
    """One line, shown by `flowzoo list`."""
    seed: Annotated[int, NOT_BOOLEAN, Field(ge=0)] = 0
    """The seed of all random number generation."""
    init: Annotated[str | None, StringFormat.MODEL] = None
    """A model that provides the network and the initial weights."""
    teacher: Annotated[str | None, StringFormat.MODEL] = None
    """A model to distill."""
    data: DataConfig = DataConfig()
    network: ComponentConfig | None = None
    method: ComponentConfig = ComponentConfig(name="flow-matching")
    train: Train = Train()
    sample: SampleConfig = SampleConfig()
    eval: EvalConfig | None = EvalConfig()
    trainer: dict[str, Any] = {}
    """Arguments of Lightning's Trainer: `devices` (1 unless set), `num_nodes`, `strategy` (`ddp` or `fsdp`),
    `precision`, `accelerator`, `logger`. Those that flowzoo sets, such as `max_steps` and `callbacks`, are rejected."""
    sweep: dict[str, Any] | None = None
    """Keys with lists of values, such as `{train.lr: [1e-4, 3e-4]}`. Each combination is one run."""
    _automatic_keys: tuple[str, ...] = PrivateAttr(())

    @property
    def automatic_keys(self) -> tuple[str, ...]:
        """The keys that were written as `auto` and have no chosen value yet."""
        return self._automatic_keys

    @automatic_keys.setter
    def automatic_keys(self, keys: tuple[str, ...]) -> None:
        self._automatic_keys = keys
