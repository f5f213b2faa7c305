"""Output schemas, cut down to what each provider's structured output accepts."""

from typing import Any

from runcap.wire import Json, as_dict, dump_text

_STRUCTURE = {"type", "properties", "required", "items", "enum", "const", "$ref", "$defs", "anyOf"}
_KEPT = _STRUCTURE | {"title", "description"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_SCALARS = ("string", "number", "boolean", "null")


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
