"""The schemas of outputs and of tools' arguments, cut down to what providers accept."""

from functools import reduce
from typing import Any

from runcap.wire import Json, as_dict, as_dicts, as_text, dump_text

_STRUCTURE = {"type", "properties", "required", "items", "enum", "const", "$ref", "$defs", "anyOf"}
_KEPT = _STRUCTURE | {"title", "description"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_SCALARS = ("string", "number", "boolean", "null")
_NOT_AT_THE_TOP = {"oneOf", "anyOf", "allOf", "not", "enum", "$ref"}
_MAX_DEPTH = 5
"""How far nested choices are followed. A reference may lead back to itself."""


def closed_schema(schema: Json) -> Json:
    """The schema with no room for unknown keys. Optional properties stay optional."""
    return _closed(schema, require_all=False)


def strict_format(schema: Json) -> Json:
    """Strict where the schema allows it: strict mode has no way to say "any key" or "any value"."""
    strict = schema.get("type") == "object" and not _is_open(schema)
    return {
        "name": "output",
        "strict": strict,
        "schema": _closed(schema, require_all=True) if strict else schema,
    }


def _children(schema: Json) -> list[Any]:
    named = [*as_dict(schema.get("properties")).values(), *as_dict(schema.get("$defs")).values()]
    listed = [child for key in ("anyOf", "oneOf", "allOf") for child in schema.get(key, ())]
    return named + listed + ([schema.get("items", {})] if schema.get("type") == "array" else [])


def _is_open(schema: object) -> bool:
    if not isinstance(schema, dict) or not schema.keys() & (_STRUCTURE | {"oneOf"}):
        return True
    if schema.get("type") == "object" and (schema.get("additionalProperties") or "properties" not in schema):
        return True
    return any(map(_is_open, _children(schema)))


def _closed(schema: object, *, require_all: bool) -> Json:
    """Constraints that a provider would reject go into the description, where the model still reads them."""
    source = dict(as_dict(schema))
    if "oneOf" in source:
        source["anyOf"] = source.pop("oneOf")
    for key in ("additionalProperties", "discriminator"):
        source.pop(key, None)
    if "$ref" in source:
        source = {key: source[key] for key in ("$ref", "$defs") if key in source}
    result = {key: source.pop(key) for key in list(source) if key in _KEPT}
    if source.get("format") in _FORMATS:
        result["format"] = source.pop("format")
    for key in result.keys() & {"properties", "$defs"}:
        result[key] = {name: _closed(child, require_all=require_all) for name, child in result[key].items()}
    if "anyOf" in result:
        result["anyOf"] = [_closed(child, require_all=require_all) for child in result["anyOf"]]
    if result.get("type") == "array":
        result["items"] = _closed(result.get("items"), require_all=require_all)
    if result.get("type") == "object":
        result["additionalProperties"] = False
        result.setdefault("properties", {})
        if require_all:
            result["required"] = list(result["properties"])
    if not result.keys() & _STRUCTURE:
        result["anyOf"] = [{"type": kind} for kind in _SCALARS]
    if source:
        result["description"] = f"{result.get('description', '')} {dump_text(source)}".lstrip()
    return result


def arguments_schema(schema: Json) -> Json:
    """A tool's schema as one plain object, since providers reject a choice of schemas at the top level.

    The choice is described in words instead. Arguments are still checked against the tool's own schema.
    """
    if not schema.keys() & _NOT_AT_THE_TOP:
        return schema
    properties, required = _flattened(schema, schema, _MAX_DEPTH)
    plain = {key: value for key, value in schema.items() if key not in _NOT_AT_THE_TOP}
    rules = dump_text({key: value for key, value in schema.items() if key in _NOT_AT_THE_TOP})
    description = f"{schema.get('description', '')} The arguments must also fit: {rules}".lstrip()
    plain.pop("discriminator", None)
    return plain | {
        "type": "object",
        "description": description,
        "properties": {
            name: ways[0] if len(ways) == 1 else {"anyOf": ways} for name, ways in properties.items()
        },
        "required": [name for name in properties if name in required],
    }


def _flattened(schema: Json, root: Json, depth: int) -> tuple[dict[str, list[Any]], set[str]]:
    """Each property with its distinct schemas over all branches, and the names that every choice requires."""
    properties = {name: [child] for name, child in as_dict(schema.get("properties")).items()}
    required = set(schema.get("required") or ())
    groups = [[one] for one in as_dicts(schema.get("allOf"))] + [
        as_dicts(schema.get(key)) for key in ("oneOf", "anyOf")
    ]
    if (reference := as_text(schema.get("$ref"))).startswith("#/"):
        groups.append([reduce(lambda node, key: as_dict(node.get(key)), reference.split("/")[1:], root)])
    for group in filter(None, groups if depth else ()):
        branches = [_flattened(branch, root, depth - 1) for branch in group]
        required |= set.intersection(*(names for _, names in branches))
        for name, ways in (pair for found, _ in branches for pair in found.items()):
            known = properties.setdefault(name, [])
            known += [way for way in ways if way not in known]
    return properties, required
