"""Inspects a JSON Schema, any part of which may be malformed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})  # Integers count as numbers.

# These keywords restrict what is valid. All others are annotations.
ASSERTIONS = frozenset(
    {
        *("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not"),
        *("if", "then", "else", "minLength", "maxLength", "pattern", "format", "multipleOf"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains", "properties", "required", "additionalProperties"),
        *("patternProperties", "propertyNames", "unevaluatedProperties", "minProperties", "maxProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    }
)
_MAX_DEPTH = 8


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def rebased(node: Any, root: str) -> Any:
    """Rewrites a schema's local `$ref`s to start at `root`, so that it can be embedded in a larger schema."""
    if isinstance(node, dict):
        return {
            key: root + value[1:] if key == "$ref" and str(value).startswith("#") else rebased(value, root)
            for key, value in node.items()
        }
    return [rebased(item, root) for item in node] if isinstance(node, list) else node


@dataclass(frozen=True)
class Schema:
    root: Any
    node: Any = ...  # This is the subschema in question, and `...` means the root.

    @property
    def assertions(self) -> dict[str, Any]:
        node = self.root if self.node is ... else self.node
        if node is False:
            return {"enum": []}
        return {key: value for key, value in node.items() if key in ASSERTIONS} if isinstance(node, Mapping) else {}

    def part(self, node: Any) -> "Schema":
        return Schema(self.root, node)

    @property
    def referred(self) -> "Schema | None":
        """The subschema that `$ref` points to, if that is a path in the same document."""
        node, (document, *steps) = self.root, str(self.assertions.get("$ref")).split("/")
        try:
            for step in steps:
                key = unquote(step).replace("~1", "/").replace("~0", "~")
                node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, TypeError, ValueError):
            return None
        return self.part(node) if document == "#" else None

    @property
    def properties(self) -> dict[str, "Schema"]:
        """The properties of this schema and of all its branches."""
        found: dict[str, Schema] = {}
        for each in self._with_branches():
            if isinstance(properties := each.assertions.get("properties"), dict):
                found = {key: self.part(node) for key, node in properties.items()} | found
        return found

    def member(self, key: str) -> "Schema":
        return self.properties.get(key) or self.part(self.assertions.get("additionalProperties") or {})

    @property
    def types(self) -> frozenset[str]:
        """The types that this schema or its branches name, or all types if they name none."""
        named: set[str] = set()
        for each in self._with_branches():
            own = each.assertions
            given = own.get("type", [])
            values = [own["const"]] if "const" in own else own.get("enum")
            if isinstance(values, list):
                named.update(map(type_of, values))
            else:
                named.update(
                    str(name).replace("integer", "number") for name in (given if isinstance(given, list) else [given])
                )
        return frozenset(named & TYPES) or TYPES

    def _with_branches(self) -> list["Schema"]:
        found, level = [], [self]
        for _ in range(_MAX_DEPTH):
            found += level
            level = [branch for each in level for branch in each.branches()][:256]
        return found

    def branches(self) -> list["Schema"]:
        lists = [nodes for key in ("allOf", "anyOf", "oneOf") if isinstance(nodes := self.assertions.get(key), list)]
        return [*(self.part(node) for nodes in lists for node in nodes), *filter(None, [self.referred])]
