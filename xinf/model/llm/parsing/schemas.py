"""What a JSON schema says, as far as parsers and grammars need to know."""

import json
from collections.abc import Mapping
from typing import Any

from xinf.model.llm.chat import Tool

Schema = Mapping[str, Any]

ANNOTATIONS = frozenset(
    "$schema $id $comment $defs definitions title description default examples deprecated "
    "readOnly writeOnly".split()
)
PLAIN_OBJECT = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_INTEGER = 9 * 10**18  # a round number below 2**63, since llguidance reads bounds as floats
_MAX_BRANCHES = 64  # a schema may refer to itself


def arguments_schema(tool: Tool) -> Schema:
    """The tool's schema. Unless it says otherwise, the parameters that it lists are all."""
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    return {"additionalProperties": False, **schema} if _lists_its_keys(schema) else schema


def narrowed(schema: Schema) -> Schema:
    """Without the room that a schema leaves by accident, and that a model can fill for ever.

    Objects lose the keys that they do not list, and integers get 64 bits. Whatever fits the
    result fits the schema.
    """
    return schema if _has_overlap(schema) else _narrowed(schema)


def _narrowed(node: Any) -> Any:
    if isinstance(node, list):
        return [_narrowed(each) for each in node]
    if not isinstance(node, Mapping):
        return node
    result = dict(node)
    for key in node.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "allOf"}:
        result[key] = _narrowed(node[key])
    for key in node.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(node[key], Mapping):
            result[key] = {name: _narrowed(each) for name, each in node[key].items()}
    if node.get("properties") and _lists_its_keys(node):
        result.setdefault("additionalProperties", False)
    is_integer = node.get("type") in ("integer", ["integer", "null"])
    if is_integer and node.keys() - ANNOTATIONS <= {"type", "minimum", "maximum"}:
        result = {"minimum": -_MAX_INTEGER, "maximum": _MAX_INTEGER, **result}
    return result


def _has_overlap(node: object) -> bool:
    """Whether two schemas may judge one value, so that narrowing one could contradict the other."""
    if isinstance(node, list):
        return any(map(_has_overlap, node))
    if not isinstance(node, Mapping):
        return False
    keys = node.keys() - ANNOTATIONS
    if keys & {"oneOf", "not", "if"} or (keys & {"$ref", "anyOf", "allOf"} and len(keys) > 1):
        return True
    parts = node.get("allOf")
    return (isinstance(parts, list) and len(parts) > 1) or any(map(_has_overlap, node.values()))


def _lists_its_keys(schema: Schema) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, Mapping) and isinstance(required, list)):
        return False
    return schema.keys() <= PLAIN_OBJECT and all(str(key) in listed for key in required)


def branches(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, through references and unions."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return found
        node = pending.pop()
        if not isinstance(node, Mapping):
            found.append({"not": {}} if node is False else {})
        elif (keys := node.keys() - ANNOTATIONS) == {"$ref"}:
            pending.append(_follow(node["$ref"], root))
        elif keys in ({"anyOf"}, {"oneOf"}) and isinstance(union := node[keys.pop()], list):
            pending += reversed(union)
        else:
            found.append(node)
    return [schema] if isinstance(schema, Mapping) else []


def types_of(branch: Schema) -> set[str]:
    """An integer counts as a number."""
    named = branch.get("type")
    if isinstance(named, str | list):
        names = [named] if isinstance(named, str) else named
        return {"number" if name == "integer" else str(name) for name in names}
    return set(map(type_of, listed_values(branch) or ())) or set(_TYPE_NAMES.values())


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def listed_values(branch: Schema) -> list[Any] | None:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def standalone(schema: object, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    part = dict(schema) if isinstance(schema, Mapping) else {"allOf": [schema]}
    if '"$ref": "#' not in json.dumps(part):
        return part
    whole = json.dumps(part | {"$defs": {"root": root}})
    moved: Schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def _follow(reference: object, root: Schema) -> object:
    node: object = root if str(reference).startswith("#") else None
    for key in str(reference).split("/")[1:]:
        node = node.get(key) if isinstance(node, Mapping) else None
    # What cannot be followed stays a constraint, for llguidance to judge.
    return {"allOf": [{"$ref": reference}]} if node is None else node
