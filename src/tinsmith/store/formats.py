"""The names under which dataclasses are stored, kept apart from the names that they have in the code."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tinsmith.store.errors import UnknownFormatError
from tinsmith.weights.parameters import ModelSpec


class RecordFormat:
    """How one dataclass is stored: under a tag, with a fixed list of field names. Neither ever changes.

    So the class may be renamed or moved freely. If a field is renamed, `renamed` maps its stored name to its new one.
    A field that is not listed is not stored, and must keep its default, or its value would be lost without a word.
    """

    def __init__(self, tag: str, cls: type, fields: Iterable[str], renamed: Mapping[str, str] | None = None) -> None:
        self.tag = tag
        self.cls = cls
        renamed = renamed or {}
        self.attributes = {name: renamed.get(name, name) for name in fields}
        """The class's name for each stored field."""
        declared = {field.name: field for field in dataclasses.fields(cls)}
        for attribute in self.attributes.values():
            if attribute not in declared:
                raise TypeError(f"{cls.__name__} has no field {attribute}, which the record {tag} stores.")
            del declared[attribute]
        self._unstored_defaults = {name: _default_of(field, tag) for name, field in declared.items()}

    @classmethod
    def from_present_names(cls, dataclass: type) -> Self:
        """A format that changes with the class, and so is only for data that need not outlast the code."""
        return cls(dataclass.__name__, dataclass, [field.name for field in dataclasses.fields(dataclass)])

    def to_fields(self, value: object) -> dict[str, Any]:
        for attribute, default in self._unstored_defaults.items():
            actual = getattr(value, attribute)
            if type(actual) is not type(default) or actual != default:
                raise TypeError(f"The record {self.tag} does not store {attribute}; add it to the record's format.")
        return {name: getattr(value, attribute) for name, attribute in self.attributes.items()}

    def from_fields(self, fields: Mapping[str, Any]) -> Any:
        """A field that was added to the format after this was stored takes its default."""
        for name in fields:
            if name not in self.attributes:
                raise UnknownFormatError(f"its {self.tag} has the unknown field {name!r}")
        return self.cls(**{self.attributes[name]: value for name, value in fields.items()})


def _default_of(field: dataclasses.Field[Any], tag: str) -> Any:
    if field.default is not dataclasses.MISSING:
        return field.default
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    raise TypeError(f"The record {tag} does not store {field.name}, so that field needs a default.")


MODEL_SPEC = RecordFormat(
    "ModelSpec", ModelSpec, ["rank", "seed", "train_attn", "train_mlp", "train_unembed", "head", "alpha", "modules"]
)
"""In the database as well as in the journal."""
