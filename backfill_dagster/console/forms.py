"""Between a form's fields and a launch's parameters."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from backfill_dagster.console.context import Form
from backfill_dagster.params.fields import ParameterField
from backfill_dagster.params.ids import as_text


@dataclass
class FormField:
    """One field as it stands on the form."""

    field: ParameterField
    group: str  # "param" or "setting"
    text: str
    problem: str | None = None

    @property
    def name(self) -> str:
        return f"{self.group}.{self.field.name}"

    @property
    def touched(self) -> bool:
        return self.text != as_typed(self.field.default)

    def options(self) -> list[tuple[str, str]]:
        """Values and labels. Without a default the first is blank, so that nothing is chosen by accident."""
        if self.field.kind == "boolean":
            listed = [("true", "Yes"), ("false", "No")]
        else:
            listed = [(text, text) for text in map(as_typed, self.field.choices) if text]
        return listed if self.field.default is not None else [("", "Choose…"), *listed]


def read_fields(fields: Sequence[ParameterField], group: str, form: Form) -> list[FormField]:
    """Only these fields are read, so nothing else in the form can reach a launch."""
    form_fields = []
    for field in fields:
        form_field = FormField(field, group, as_typed(field.default))
        typed, uploads = form.get(form_field.name), form.get(f"file.{form_field.name}")
        try:
            if typed:
                form_field.text = as_text(typed[0]).replace("\r\n", "\n")
            if uploads and field.kind == "ids":
                if form_field.touched and form_field.text.strip():
                    raise ValueError("has both pasted ids and a file; give one of them")
                form_field.text = as_text(uploads[0]).replace("\r\n", "\n")
                if not form_field.text.strip():
                    raise ValueError("is an empty file; choose the one that holds the ids")
        except ValueError as error:
            form_field.problem = str(error)
        form_fields.append(form_field)
    return form_fields


def supplied(form_fields: Sequence[FormField]) -> dict[str, str]:
    """A field left as it was offered is left out, so the model's own default applies."""
    return {form_field.field.name: form_field.text for form_field in form_fields if form_field.touched}


def as_typed(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
