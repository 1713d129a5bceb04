"""The HTML templates in this package."""

import jinja2


def load_template(file_name: str) -> jinja2.Template:
    """Return a template that escapes every value, and raises for an undefined name."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(file_name)
