"""A self-contained HTML page.

A template extends `page.html`, fills the blocks `title`, `content` and `footer`, and imports the macros
`table(Table)` and `figure(svg, caption)` from `parts.html`.
"""

from typing import Any

import jinja2
from markupsafe import Markup

from recbole_h2o.reporting.text import escape_unprintable


def render_page(package: str, template: str, **values: Any) -> str:
    """Render `template` from the templates/ directory of `package`. `values` are escaped, except Markup."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(name) for name in (package, "recbole_h2o.reporting")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escape_unprintable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(values)
