"""One page for each kind of result."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader


def page(data: Mapping[str, Any]) -> str:
    environment = Environment(loader=PackageLoader("endlens.report"), autoescape=True)
    return environment.get_template("base.html").render(data=data)
