"""Removes the keywords that llguidance cannot enforce from a JSON Schema, and reports which they were."""

import json
from collections.abc import Callable
from typing import Any

import llguidance
import regex

_UNSUPPORTED = (
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "$dynamicAnchor", "$recursiveAnchor"),
)
_BY_VALUE = (("pattern", "string"), ("format", "string"), ("multipleOf", "number"))
# llguidance supports these only in some contexts, so each is dropped only if the schema does not compile with it.
_CONTEXT_DEPENDENT = ("oneOf", "minProperties", "maxProperties", "patternProperties", "multipleOf", "allOf")
_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_LISTS = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_HOLD_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_LOOKAROUND = r"\(\?<?[=!](?P<inside>(?:\\.|\[(?:\\.|[^\]\\])*\]|\((?&inside)\)|[^()\\\[])*+)\)"


def enforceable(schema: Any) -> tuple[Any, list[str]]:
    """Returns the relaxed schema and the dropped keywords.

    An invalid schema stays invalid, so that the compiler can report the mistake.
    """
    if _compiles(schema):
        return schema, []

    def without(keywords: tuple[str, ...]) -> tuple[Any, list[str]]:
        dropped: set[str] = set()
        return _each_node(schema, lambda node: _relaxed(node, keywords, dropped)), sorted(dropped)

    keywords: tuple[str, ...] = ()
    if not _compiles(without(())[0]):
        keywords = _CONTEXT_DEPENDENT
        for keyword in reversed(_CONTEXT_DEPENDENT):
            fewer = tuple(each for each in keywords if each != keyword)
            keywords = fewer if _compiles(without(fewer)[0]) else keywords
    return without(keywords if _compiles(without(keywords)[0]) else ())


def _compiles(schema: Any) -> bool:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    return not llguidance.LLMatcher.validate_grammar(grammar)


def _each_node(node: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    if not isinstance(node, dict):
        return node
    node = change(dict(node))
    for key, value in node.items():
        if key in _HOLD_LISTS and isinstance(value, list):
            node[key] = [_each_node(item, change) for item in value]
        elif key in _HOLD_MAPS and isinstance(value, dict):
            node[key] = {name: _each_node(item, change) for name, item in value.items()}
        elif key in _HOLD_ONE:
            node[key] = _each_node(value, change)
    return node


def _relaxed(node: dict[str, Any], also: tuple[str, ...], dropped: set[str]) -> dict[str, Any]:
    _restate(node)
    for keyword, kind in _BY_VALUE:
        if keyword in node and not _compiles({"type": kind, keyword: node[keyword]}):
            dropped.add(keyword)
            value = node.pop(keyword)
            if keyword == "pattern" and _compiles({"pattern": (rest := regex.sub(_LOOKAROUND, "", str(value)))}):
                node[keyword] = rest
    odd = ["required"] * isinstance(node.get("required"), bool) + ["$ref"] * (str(node.get("$ref", "#"))[:1] != "#")
    for keyword in (*_UNSUPPORTED, *also, *odd):
        if keyword in node:
            dropped.add(keyword)
            value = node.pop(keyword)
            if keyword == "oneOf":
                node.setdefault("anyOf", value)
            elif keyword == "patternProperties":
                node.pop("additionalProperties", None)
    return node


def _restate(node: dict[str, Any]) -> None:
    """Replaces keywords that llguidance would refuse with equivalent ones, in place."""
    for keyword, idle in (("uniqueItems", False), ("unevaluatedProperties", True), ("unevaluatedItems", True)):
        if node.get(keyword) is idle:
            del node[keyword]
    if "unevaluatedProperties" in node and not node.keys() & {"allOf", "anyOf", "oneOf", "$ref", "if"}:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    names = node.get("propertyNames")
    if not isinstance(names, dict) or node.keys() & {"properties", "patternProperties"}:
        return
    values, rules = node.get("additionalProperties", {}), names.keys() - {"type", "title", "description"}
    if rules == {"enum"} and isinstance(names["enum"], list):
        node.update(properties={str(name): values for name in names["enum"]}, additionalProperties=False)
    elif rules == {"pattern"} and _compiles({"pattern": names["pattern"]}):
        node.update(patternProperties={names["pattern"]: values}, additionalProperties=False)
    elif rules:
        return
    del node["propertyNames"]
