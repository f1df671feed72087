"""The `data` section of images."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, WrapValidator

from flowzoo.config.fields import Inheritance, StringFormat, StringList
from flowzoo.config.schema import DataConfig, PositiveInt, ProperFraction

AugmentSetting = Literal["auto", False] | ProperFraction


def parse_augment_setting(value: Any, parse: Callable[[Any], Any]) -> Any:
    """Call `parse`. Its own error names only the first member of the union."""
    try:
        return parse(value)
    except ValidationError:
        raise ValueError("expected 'auto', false or a probability below 1") from None


class ImageDataConfig(DataConfig):
    """The `data` keys of images. `vae` and `text_encoder` are inherited from the parent model's `Space`."""

    size: Annotated[PositiveInt | tuple[PositiveInt, PositiveInt] | None, Inheritance.ALWAYS] = None
    """A side length, or `[height, width]`. By default the size of the files, and at most 64.
    `auto` allows more on a GPU."""
    channels: Annotated[Literal[1, 3] | None, Inheritance.ALWAYS] = None
    """1 for grayscale, 3 for RGB. By default 1 only if all files are grayscale."""
    vae: Annotated[str | None, StringFormat.MODEL] = None
    """Train on the latents of this diffusers VAE: a directory, or `hf:OWNER/NAME`."""
    fit: Annotated[Literal["crop", "pad"] | None, Inheritance.ALWAYS] = None
    """`crop` (the default) is a center crop; `pad` pads with white."""
    flip: Annotated[bool | None, Inheritance.TEACHER] = None
    """Flip each image horizontally with probability 0.5. Off by default."""
    augment: Annotated[AugmentSetting | None, WrapValidator(parse_augment_setting), Inheritance.NEVER] = None
    """Flip and shift the training images, with the transform as a condition, so that samples stay untransformed. The
    probability of each transform, `false`, or `auto` for one that rises from 0 to 0.5 between epochs 15 and 45."""
    labels: Annotated[bool | str | None, StringFormat.PATH, Inheritance.TEACHER] = None
    """Whether to condition on labels, or the path of a table with the columns `item` and `label`. By default labels
    are used if present."""
    text_encoder: Annotated[str | None, StringFormat.MODEL] = None
    """Condition on captions, embedded by this frozen encoder: a directory, or `hf:OWNER/NAME`."""
    captions: Annotated[StringList | None, StringFormat.TEXT, Inheritance.TEACHER] = None
    """Templates that replace caption files, such as `a photo of a {label}`."""
    max_tokens: Annotated[Annotated[PositiveInt, Field(ge=8, le=4096)] | None, Inheritance.ALWAYS] = None
    """The maximum caption length in tokens. By default 77, or the pipeline's limit."""
