"""Schemas as Pydantic, Zod and MCP servers write them."""

import json

import jsonschema
import pytest

from modules.text.lenient_schema import enforceable

ZOD_PATTERN = "^(?!\\.)(?!.*\\.\\.)[A-Za-z0-9.]+$"
CASES = [
    ({"type": "array", "items": {"enum": ["n", "s", "e", "w"]}, "uniqueItems": True}, ["uniqueItems"]),
    ({"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 4}]}, ["oneOf"]),
    ({"type": "object", "propertyNames": {"pattern": "^[a-z]+$"}}, []),
    ({"type": "object", "propertyNames": {"maxLength": 3}}, ["propertyNames"]),
    ({"type": "string", "format": "directory-path"}, ["format"]),
    ({"type": "string", "pattern": ZOD_PATTERN}, ["pattern"]),
    ({"type": "array", "uniqueItems": False, "items": {"oneOf": [{"type": "null"}, {"type": "integer"}]}}, []),
    (
        {"properties": {"not": {"not": {"const": 1}}, "b": {"$ref": "other.json", "required": True}}},
        ["$ref", "not", "required"],
    ),
    (
        {"type": "object", "properties": {"a": {"format": "date"}}, "minProperties": 1, "if": {}},
        ["if", "minProperties"],
    ),
]


@pytest.mark.parametrize(("schema", "named"), CASES)
def test_what_is_not_enforced_is_named(scripted, schema, named):
    for seed in range(3):
        reply = scripted.complete("x", json_schema=schema, seed=seed, max_tokens=200)
        expected = [f"The schema has keywords that are not enforced: {', '.join(named)}."] if named else None
        assert reply.get("warnings") == expected
        if reply["choices"][0]["finish_reason"] == "stop":
            jsonschema.validate(json.loads(reply["choices"][0]["text"]), enforceable(schema)[0] if named else schema)


def test_the_rest_of_a_pattern_is_enforced():
    assert enforceable({"pattern": ZOD_PATTERN})[0] == {"pattern": "^[A-Za-z0-9.]+$"}


def test_a_wrong_tool_costs_only_its_own_schema(scripted):
    tools = [{"type": "function", "function": {"name": "odd", "parameters": {"properties": {"a": {"type": "str"}}}}}]
    body = {"messages": [{"role": "user", "content": "x"}], "tools": tools, "max_tokens": 1}
    assert "tool odd is not enforced" in scripted.http.post("/v1/chat/completions", json=body).json()["warnings"][0]
    error = scripted.http.post("/v1/chat/completions", json=body | {"tool_choice": "required"}).json()["error"]
    assert error["param"] == "tools" and "odd" in error["message"]
