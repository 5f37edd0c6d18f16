"""JSON schemas of awkward shapes."""

from hypothesis import strategies as st


def response_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def holding(schema, names="a"):
    return {"type": "object", "properties": dict.fromkeys(names, schema), "required": list(names)}


def chain(length, names="a"):
    """Of definitions, each of which refers to the next."""
    definitions = {f"d{at}": holding({"$ref": f"#/$defs/d{at + 1}"}, names) for at in range(length)}
    if length > 500:  # to stay within the limit on characters
        definitions = {name: {"properties": one["properties"]} for name, one in definitions.items()}
    return {"$defs": definitions | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def chain_by_anchors(length):
    """The same, with references that only the compiler follows."""
    definitions = {f"{at}": {"$anchor": f"d{at}", "items": {"$ref": f"#d{at + 1}"}} for at in range(length)}
    return {"$defs": definitions | {"last": {"$anchor": f"d{length}"}}, "$ref": "#d0"}


def nested(depth):
    return holding(nested(depth - 1)) if depth else {"type": "null"}


def optional(count):
    return {"type": "object", "properties": {f"p{at}": {"type": "null"} for at in range(count)}}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)
_SIZES = st.sampled_from([0, 1, 3, 10**4, 10**9, 2**64, -1])
_LEAVES = st.fixed_dictionaries(
    {"type": st.sampled_from(["string", "integer", "number", "array", "object"])},
    optional={
        "pattern": st.sampled_from(["^(a+)+$", "^a{99999}$", "(", "^[ab]*a[ab]{99}$", r"^\w{3}$"]),
        **dict.fromkeys(["minLength", "maxItems", "maximum"], _SIZES),
    },
)
_REFERENCES = st.sampled_from(["#", "#/anyOf/0", "#/properties/a", "#/items", "#/type", "#/anyOf/x", "#a"])
SCHEMAS = st.recursive(
    _LEAVES | st.fixed_dictionaries({"$ref": _REFERENCES}) | st.fixed_dictionaries({"enum": JSON}),
    lambda inner: (
        inner.map(holding)
        | st.fixed_dictionaries({"items": inner})
        | st.dictionaries(st.sampled_from(["anyOf", "allOf", "oneOf", "prefixItems"]), st.lists(inner, max_size=3))
    ),
    max_leaves=6,
)
