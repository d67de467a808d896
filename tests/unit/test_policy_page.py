"""Run this file to write the page's table again."""

import json
from pathlib import Path

from pydantic import BaseModel

from rollbackd.policy.duration import format_duration
from rollbackd.policy.model import Policy

PAGE = Path(__file__).parents[2] / "docs/policy.md"
RULE = "|---|---|---|\n"


def rows(model, prefix=""):
    schema = model.model_json_schema()["properties"]
    for field in model.model_fields.values():
        name, default = prefix + field.alias, field.default
        if isinstance(default, BaseModel):
            yield from rows(type(default), f"{name}.")
            continue
        if isinstance(default, int | float) and "x-kubernetes-int-or-string" in schema[field.alias]:
            default = format_duration(default)
        shown = "" if default in (None, ()) else f"`{default if isinstance(default, str) else json.dumps(default)}`"
        yield f"| `{name}` | {shown} | {field.description} |\n"


def page():
    return PAGE.read_text().partition(RULE)[0] + RULE + "".join(rows(Policy))


def test_the_page_lists_every_setting_as_it_is():
    assert PAGE.read_text() == page(), f"run: python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(page())
