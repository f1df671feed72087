"""Self-contained HTML reports. All text is escaped."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from flowzoo.utils.files import write_text
from flowzoo.utils.logs import logger


@dataclass(frozen=True)
class Section:
    """One section of a report. Its parts are rendered in the order table, notes, figures, code.

    Attributes:
        title: The heading.
        table: Rows of text. The first row is the header.
        notes: Paragraphs of text.
        figures: PNG images by caption.
        captions: Whether the captions are displayed. They are always the images' alt text.
        pixels: Whether the figures are enlarged without interpolation.
        code: Preformatted text.
    """

    title: str
    table: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    figures: Mapping[str, bytes] = field(default_factory=dict)
    captions: bool = False
    pixels: bool = False
    code: str = ""


def write_report(path: Path, title: str, summary: str, sections: Sequence[Section]) -> None:
    """Write an HTML file with embedded images, atomically."""
    source = files("flowzoo.reporting").joinpath("report.html.j2").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined).from_string(source)
    html = template.render(
        title=title, summary=summary, sections=sections, encode_base64=lambda png: base64.b64encode(png).decode()
    )
    write_text(path, html)


def write_evaluation_report(path: Path, source_names: Iterable[str], sections: Sequence[Section]) -> None:
    """Write the report of `flowzoo eval`, and log its path."""
    write_report(path, "Evaluation", ", ".join(source_names), sections)
    logger.info(f"Report: {path}")
