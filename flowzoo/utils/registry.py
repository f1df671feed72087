"""Registries map the names in recipes and stored models to classes and functions.

Built-in entries are listed by module and imported on first use, so listing them imports nothing.
"""

import importlib
import inspect
import runpy
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

from flowzoo.utils.errors import FlowzooError, format_suggestion

Entry = TypeVar("Entry", bound=Callable[..., Any])
ComponentSpec = str | dict[str, Any]  # a registered name, or a mapping of `name` and the entry's options


class Configurable:
    """The base of registry entries whose options are their constructor arguments."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Build an instance from validated options."""
        return cls(**config)


class Registry:
    """Maps names to classes or functions. An entry's parameters are its recipe keys.

    Args:
        kind: The type of the entries, for messages.
        built_in: The module, relative to `flowzoo`, that registers each built-in name.
        supplied: Parameters that flowzoo passes, and that are therefore not recipe keys.
        name_attribute: A class attribute that registration sets to the entry's name.
        recipe_key: The key that selects an entry, for the messages of `build_entry`. By default `kind`.
    """

    def __init__(
        self,
        kind: str,
        built_in: Mapping[str, str],
        supplied: tuple[str, ...] = (),
        name_attribute: str | None = None,
        recipe_key: str | None = None,
    ) -> None:
        self.kind = kind
        self.recipe_key = recipe_key or kind
        self.supplied = supplied
        self.built_in = dict(built_in)
        self._name_attribute = name_attribute
        self._entries: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """Return a decorator that registers a class or function as `name`."""

        def add_entry(entry: Entry) -> Entry:
            if name in self.built_in and entry.__module__ != f"flowzoo.{self.built_in[name]}":
                raise FlowzooError(f"'{name}' is a built-in {self.kind}. Choose another name.")
            if self._name_attribute:
                setattr(entry, self._name_attribute, name)
            self._entries[name] = entry
            return entry

        return add_entry

    def list_names(self) -> list[str]:
        """Return the built-in and registered names, sorted."""
        return sorted({*self.built_in, *self._entries})

    def require_name(self, name: str) -> None:
        """Raise if `name` is unknown. No built-in entry is imported."""
        if name not in self.list_names():
            load_entry_points()
        if name not in self.list_names():
            raise FlowzooError(
                f"There is no {self.kind} named '{name}'. {format_suggestion(name, self.list_names())} "
                "If a plugin defines it, pass --plugin FILE.py or import the plugin first."
            )

    def get(self, name: str) -> Any:
        """Return the class or function that is registered as `name`."""
        if name not in self._entries:
            self.require_name(name)
        if name not in self._entries:
            importlib.import_module(f"flowzoo.{self.built_in[name]}")
        return self._entries[name]

    def build_entry(self, spec: ComponentSpec) -> Any:
        """Validate the options in `spec` and pass them to the entry's `from_config`."""
        options = {"name": spec} if isinstance(spec, str) else dict(spec)
        if not isinstance(name := options.pop("name", None), str):
            raise FlowzooError(f"A {self.kind} must be a name, or a mapping with the key 'name', got {spec!r}.")
        return self.get(name).from_config(self.validate_options(name, options, self.recipe_key))

    def get_parameters(self, name: str) -> dict[str, inspect.Parameter]:
        """Return the entry's named parameters, including those that its `**kwargs` forwards to base classes."""
        entry = self.get(name)
        constructors = [vars(base)["__init__"] for base in getattr(entry, "__mro__", ()) if "__init__" in vars(base)]
        parameters: dict[str, inspect.Parameter] = {}
        for depth, function in enumerate(constructors or [entry]):
            declared = list(inspect.signature(function, eval_str=True).parameters.values())[bool(constructors) :]
            for parameter in declared:
                is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
                is_required_positional = (
                    parameter.default is parameter.empty and parameter.kind != parameter.KEYWORD_ONLY
                )
                # A subclass passes the required positional arguments of its base, unless flowzoo supplies them.
                is_internal = depth and is_required_positional and parameter.name not in self.supplied
                if not (is_variadic or is_internal):
                    parameters.setdefault(parameter.name, parameter)
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in declared):
                break
        return parameters

    def validate_options(self, name: str, overrides: Mapping[str, Any], key: str) -> dict[str, Any]:
        """Validate options against the entry's annotations, and add the defaults of its signature.

        Defaults behind `**kwargs` are not added, because the subclass may set those arguments itself.

        Args:
            name: The entry.
            overrides: The options to validate.
            key: The recipe section, which prefixes the option names in messages.
        """
        parameters = {
            option: value for option, value in self.get_parameters(name).items() if option not in self.supplied
        }
        declared = [option for option in inspect.signature(self.get(name)).parameters if option in parameters]
        defaults = {option: parameters[option].default for option in declared}
        options = {option: default for option, default in defaults.items() if default is not inspect.Parameter.empty}
        for option, value in overrides.items():
            if option not in parameters:
                hint = format_suggestion(f"{key}.{option}", (f"{key}.{valid}" for valid in parameters))
                raise FlowzooError(f"Unknown key '{key}.{option}' for the {self.kind} '{name}'. {hint}")
            options[option] = validate_option(f"{key}.{option}", value, parameters[option].annotation)
        if missing := [f"{key}.{option}" for option in declared if option not in options]:
            raise FlowzooError(f"The {self.kind} '{name}' needs {', '.join(missing)}.")
        return options


def validate_option(key: str, value: Any, annotation: Any) -> Any:
    """Convert the `value` of the recipe key `key` to the type `annotation`, or raise."""
    from pydantic import TypeAdapter, ValidationError

    try:
        converted = TypeAdapter(Any if annotation is inspect.Parameter.empty else annotation).validate_python(value)
    except ValidationError as error:
        raise FlowzooError(f"{key}: {error.errors()[0]['msg']}, got {value!r}.") from None
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise FlowzooError(f"{key}: expected a number, got {value!r}.")
    return converted


@cache
def load_entry_points() -> None:
    """Import the installed packages that declare a `flowzoo.plugins` entry point."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group="flowzoo.plugins"):
        entry_point.load()


def load_plugin(path: str | Path) -> None:
    """Execute the Python file `path`, whose decorators add entries to the registries."""
    if not Path(path).is_file():
        raise FlowzooError(f"The plugin {path} does not exist.")
    runpy.run_path(str(path), run_name=f"flowzoo_plugin_{Path(path).stem}")


networks = Registry(
    "network",
    {
        name: f"nets.{name}"
        for name in (
            "conv",
            "gated",
            "imported",
            "mlp",
            "pipeline",
            "residual",
            "towers",
            "transformer",
            "unet",
            "uvit",
        )
    },
    supplied=("layout",),
)
datasets = Registry(
    "data set",
    {
        **dict.fromkeys(("two-gaussians", "moons"), "modalities.array.toys"),
        **dict.fromkeys(("digits", "mnist", "fashion-mnist", "cifar10", "celeba"), "modalities.image.public_datasets"),
        "images": "modalities.image.datamodule",
        "table": "modalities.table.datamodule",
        "tensors": "modalities.array.datamodule",
    },
    supplied=("batch_size", "seed"),
)
training_methods = Registry(
    "method",
    {
        "flow-matching": "methods.flow_matching",
        "distillation": "methods.distillation.method",
        "reflow": "methods.reflow",
        "mean-flow": "methods.mean_flow",
        "table-distillation": "methods.table_distillation",
        "contrastive": "methods.contrastive",
        "it-gan": "methods.itgan",
    },
    supplied=("net", "teacher", "space", "train", "seed"),
)
objectives = Registry(
    "objective",
    {
        name: f"methods.distillation.objectives.{name}"
        for name in ("discriminator", "dmd", "frechet", "realuid", "sid", "sinkhorn", "uid")
    },
)
data_modalities = Registry("modality", {name: f"modalities.{name}.modality" for name in ("array", "image", "table")})
generator_types = Registry(
    "generator",
    {
        "flow": "generators.velocity_field",
        "one-step": "generators.one_step",
        "mean-flow": "generators.one_step",
        "token-flow": "generators.categorical_flow",
        "token-chain": "generators.nade",
        "it-gan": "generators.neural_ode",
        "contrastive": "generators.dual_encoder",
    },
    name_attribute="kind",
)
codec_types = Registry(
    "codec",
    {
        "pixels": "codecs.pixels",
        "latents": "codecs.latents",
        "standardised": "codecs.arrays",
        "table": "codecs.table.codec",
    },
    name_attribute="kind",
)
solvers = Registry(
    "solver", dict.fromkeys(("euler", "multistep", "predictor-corrector", "midpoint", "heun", "dopri5"), "flow.solvers")
)
paths = Registry("path", dict.fromkeys(("straight", "cosine"), "flow.paths"), recipe_key="method.path")
couplings = Registry(
    "coupling", dict.fromkeys(("independent", "optimal-transport"), "flow.couplings"), recipe_key="method.coupling"
)
