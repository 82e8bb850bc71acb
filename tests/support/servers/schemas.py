"""Check a value against as much of JSON Schema as the server's description uses."""

import functools

_TYPES = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}


def resolved(description, reference):
    return functools.reduce(dict.__getitem__, reference.removeprefix("#/").split("/"), description)


def matches(description, schema, value):
    """An object with named properties may have no others."""
    check = functools.partial(matches, description)
    if "$ref" in schema:
        return check(resolved(description, schema["$ref"]), value)
    if "anyOf" in schema:
        return any(check(option, value) for option in schema["anyOf"])
    if value not in schema.get("enum", [value]) or ("type" in schema and type(value) not in _TYPES[schema["type"]]):
        return False
    if "items" in schema:
        return all(check(schema["items"], item) for item in value)
    if properties := schema.get("properties"):
        has_its_keys = set(schema.get("required", [])) <= set(value) <= set(properties)
        return has_its_keys and all(check(properties[name], item) for name, item in value.items())
    return True
