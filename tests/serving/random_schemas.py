"""Random JSON schemas, and values that come close to fitting them. The `jsonschema` package says which do."""

KEYS = ["a", "b", "path", "x-y", "_z", "城", 'q"&', ""]
OTHER_KEYS = ["c", "x-1", "x-long", "zz", 'x-"\n', "\\&g"]
TEXTS = ["", "a", "ab", "abc", "xaby", "12", "🦊 é", 'a"b\\', "line\nbreak", "\x7f\x00", "<|sep|>", "null"]
FORMATTED = {
    "date": ["2024-02-29", "2023-02-29", "2023-12-31"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000", "123"],
    "ipv4": ["192.0.2.1", "192.0.2.256"],
    "ipv6": ["::", "::1", "2001:db8::", "1:2:3:4:5:6:7:8", "::ffff:192.0.2.1", "1::2::3"],
    "email": ["sam@example.org", "sam"],
}
NUMBERS = [0, 1, 2, -3, 12, 100, 0.5, -1.5, 2.25, 1e-07, 1e16]
PATTERNS = ["^a", "b$", "ab", "^[a-c]+$", r"^\d+$|^x", "(^a$)|(y$)", r'"b\\', "^[^a]{2,}$", "^.+$"]


def any_value(random, depth=2):
    match random.randrange(6 if depth > 0 else 4):
        case 0:
            return random.choice([None, True, False])
        case 1:
            return random.choice(NUMBERS)
        case 2 | 3:
            return random.choice(TEXTS)
        case 4:
            return [any_value(random, depth - 1) for _ in range(random.randrange(3))]
    return {key: any_value(random, depth - 1) for key in random.sample(OTHER_KEYS, random.randrange(3))}


def some(random, chance, **keywords):
    return {key: value for key, value in keywords.items() if random.random() < chance}


def object_schema(random, depth):
    names = random.sample(KEYS, random.randrange(4))
    schema = {"type": "object", "properties": {name: any_schema(random, depth - 1) for name in names}}
    schema["required"] = [name for name in [*names, "c"] if random.random() < (0.1 if name == "c" else 0.5)]
    schema |= some(random, 0.6, additionalProperties=random.choice([False, False, any_schema(random, 0)]))
    return schema | some(
        random,
        0.08,
        patternProperties={"^x-": any_schema(random, 0), "g$": {"type": ["string", "null"]}},
        propertyNames=random.choice([{"maxLength": 3}, {"enum": ["a", "c", "zz"]}, {"type": "string"}]),
        minProperties=random.randrange(3),
        maxProperties=random.randrange(4),
    )


def any_schema(random, depth):
    def inner():
        return any_schema(random, depth - 1)

    match random.randrange(13 if depth > 0 else 6):
        case 0:
            lengths = {"minLength": random.randrange(3), "maxLength": random.randrange(1, 5)}
            return {"type": "string"} | some(random, 0.3, pattern=random.choice(PATTERNS), **lengths)
        case 1:
            ends = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
            bounds = some(
                random, 0.2, multipleOf=random.choice([2, 3]), **{x: random.choice(NUMBERS[:9]) for x in ends}
            )
            return {"type": random.choice(["number", "integer"])} | bounds
        case 2:
            return {"type": random.sample(["string", "integer", "boolean", "null"], 2)} | some(random, 0.3, minLength=1)
        case 3:
            return {"enum": [any_value(random, 1) for _ in range(3)]} | some(random, 0.2, type="string")
        case 4:
            return {"type": "string", "format": random.choice(list(FORMATTED))}
        case 5:
            return random.choice([True, False, {}, {"const": any_value(random)}, {"$ref": "#/$defs/shared"}])
        case 6 | 7:
            return object_schema(random, depth)
        case 8:
            counts = {"minItems": random.randrange(3), "maxItems": random.randrange(4)}
            return {"type": "array", "items": inner()} | some(random, 0.3, prefixItems=[inner(), inner()], **counts)
        case 9 | 10:
            return {random.choice(["anyOf", "anyOf", "oneOf", "allOf"]): [inner(), inner()]}
        case 11:
            return {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
    return random.choice([{"type": "array", "uniqueItems": True}, {"not": inner()}, {"format": "path"}])


def tool_schema(random):
    shared = {"$defs": {"shared": object_schema(random, 0) | {"properties": {"a": {"type": "integer"}}}}}
    shared["$defs"]["shared"] |= {"additionalProperties": False, "patternProperties": {}}
    if random.random() < 0.15:
        return {random.choice(["anyOf", "allOf", "oneOf"]): [object_schema(random, 1) for _ in range(2)]} | shared
    return object_schema(random, 3) | shared


def value_near(random, schema, root, depth=4):
    """Its keys are in a random order."""
    if not isinstance(schema, dict) or depth < 0 or random.random() < 0.05:
        return any_value(random)
    if "$ref" in schema:
        return value_near(random, root if schema["$ref"] == "#" else root["$defs"]["shared"], root, depth - 1)
    if branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return value_near(random, random.choice(branches), root, depth)
    if "enum" in schema or "const" in schema:
        value = random.choice(schema.get("enum") or [schema["const"]])
        return dict(reversed(value.items())) if isinstance(value, dict) else value
    match random.choice(kind) if isinstance(kind := schema.get("type"), list) else kind:
        case "string":
            return random.choice(FORMATTED.get(schema.get("format"), TEXTS))
        case "number" | "integer":
            return random.choice(NUMBERS[:-1] if "integer" in kind or "multipleOf" in schema else NUMBERS)
        case "array":
            items = [*schema.get("prefixItems", ()), *[schema.get("items")] * 3][: random.randrange(4)]
            return [value_near(random, item, root, depth - 1) for item in items]
        case "object":
            known, rest = schema["properties"], schema.get("additionalProperties")
            names = [
                x
                for x in [*known, *OTHER_KEYS]
                if x in schema["required"] or random.random() < (0.5 if x in known else 0.05)
            ]
            random.shuffle(names)
            return {name: value_near(random, known.get(name, rest), root, depth - 1) for name in names}
    return random.choice([None, True])
