"""`flowzoo list` and `flowzoo show`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from flowzoo.cli.options import PluginsOption
from flowzoo.cli.output import print_result
from flowzoo.utils.text import format_table


def list_names(plugins: PluginsOption = None) -> None:
    """List the recipes, zoo models and registered components."""
    from flowzoo.config.loading import list_shipped_recipes, read_tree
    from flowzoo.utils import registry
    from flowzoo.zoo.catalog import ZOO

    registry.load_entry_points()
    recipes = [(name, read_tree(path)["description"]) for name, path in list_shipped_recipes().items()]
    print_result("Recipes", *format_table(recipes, "  "))
    print_result("\nModels", *format_table([(name, entry.description) for name, entry in ZOO.items()], "  "))
    for entries in (
        registry.datasets,
        registry.networks,
        registry.training_methods,
        registry.objectives,
        registry.solvers,
        registry.paths,
        registry.couplings,
        registry.generator_types,
        registry.codec_types,
    ):
        print_result(f"\n{entries.kind.capitalize()}s\n  {', '.join(entries.list_names())}")
    print_result(f"\nModalities\n  {', '.join(registry.data_modalities.list_names())}")


def show_recipe_or_model(
    name: Annotated[str, Argument(help="A recipe or a model.")], plugins: PluginsOption = None
) -> None:
    """Print a recipe as YAML to copy and edit, or a model's card."""
    from flowzoo.config.loading import dump_recipe, find_recipe, list_shipped_recipes, load_recipe
    from flowzoo.zoo.catalog import is_model_name

    if name in list_shipped_recipes():
        print_result(find_recipe(name).read_text(encoding="utf-8").rstrip())
    elif is_model_name(name) or Path(name).is_dir() or name.endswith((".ckpt", ".pt", ".pth")):
        from flowzoo.models.card import format_card
        from flowzoo.zoo.reading import read_state

        print_result(format_card(read_state(name)).rstrip())
    else:
        print_result(dump_recipe(load_recipe(name)).rstrip())
