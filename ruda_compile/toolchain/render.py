"""Fills in the templates."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ruda_compile import templates


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(templates.__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(template: str, /, **values: Any) -> str:
    return _environment().get_template(template).render(**values)
