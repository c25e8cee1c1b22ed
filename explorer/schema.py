"""Schemas: how a record is laid out in a JSON file, whatever its class and its attributes are called.

A schema checks each value as it reads it, and nothing in a file names code to run. This is ours, and not a library's,
because a machine that replays a plan may have nothing but torch.
"""

import base64
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_REQUIRED = object()


class Schema(NamedTuple):
    """A value's layout in a file. `encode` gives plain JSON data. `decode` takes such data back, or raises `Damage`."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class Damage(ValueError):
    """Data that does not fit its schema. `keys` lead to it, the innermost first."""

    def __init__(self, problem: str, *, whole_sentence: bool = False) -> None:
        self.problem, self.whole_sentence = problem, whole_sentence
        self.keys: list[str] = []

    def __str__(self) -> str:
        named = [] if self.whole_sentence else self.keys[:1] or ["it"]
        around = self.keys[len(named) :]
        return " ".join([*named, self.problem]) + (f" (in {'.'.join(around[::-1])})" if around else "")


def expect(data: Any, kind: type, what: str) -> Any:
    if type(data) is not kind:
        raise Damage(f"is {data!r:.20}, not {what}")
    return data


def number(low: float = -(2**63), high: float = 2**63, *, kind: type = float) -> Schema:
    """A number from `low` to `high`, both included. One that would not be read is not written either."""

    def decode(data: Any) -> Any:
        if type(data) not in (int, kind):
            raise Damage(f"is {data!r:.20}, not a {'number' if kind is float else 'whole number'}")
        if not low <= data <= high:
            raise Damage(f"is {data!r:.20}, which is out of range")
        return kind(data)

    return Schema(lambda value: decode(kind(value)), decode)


def _decode_any_float(data: Any) -> float:
    return float(data if data in ("nan", "inf", "-inf") else _ANY_NUMBER.decode(data))


TEXT = Schema(str, lambda data: expect(data, str, "text"))
FLAG = Schema(bool, lambda data: expect(data, bool, "true or false"))
INTEGER = number(high=2**63 - 1, kind=int)
COUNT = number(0, 2**63 - 1, kind=int)  # of bytes, mostly
AMOUNT = number(low=0)  # a time, a rate or a share
_ANY_NUMBER = number(-math.inf, math.inf)
ANY_FLOAT = Schema(lambda value: value if math.isfinite(value) else str(value), _decode_any_float)
BYTES = Schema(
    lambda data: base64.b64encode(data).decode(), lambda data: base64.b64decode(TEXT.decode(data), validate=True)
)


def choice(*texts: str) -> Schema:
    def decode(data: Any) -> str:
        if data not in texts:
            raise Damage(f"is {data!r:.20}, not one of {texts}")
        return data

    return Schema(str, decode)


def nullable(item: Schema) -> Schema:
    return Schema(
        lambda value: None if value is None else item.encode(value),
        lambda data: None if data is None else item.decode(data),
    )


def sequence(item: Schema) -> Schema:
    """A tuple, as an array."""
    return Schema(
        lambda values: list(map(item.encode, values)),
        lambda data: tuple(map(item.decode, expect(data, list, "an array"))),
    )


def pair(first: Schema, second: Schema) -> Schema:
    def decode(data: Any) -> tuple[Any, Any]:
        if len(expect(data, list, "a pair")) != 2:
            raise Damage(f"is {data!r:.20}, not a pair")
        return first.decode(data[0]), second.decode(data[1])

    return Schema(lambda values: [first.encode(values[0]), second.encode(values[1])], decode)


def mapping(key: Schema, value: Schema) -> Schema:
    """A dict, as an array of pairs. Its order can matter, and tools that rewrite JSON sort an object's keys."""
    pairs = sequence(pair(key, value))

    def decode(data: Any) -> dict[Any, Any]:
        if len(table := dict(pairs.decode(data))) < len(data):
            raise Damage("has a key twice")
        return table

    return Schema(lambda values: pairs.encode(values.items()), decode)


def either(*cases: tuple[type, Schema], otherwise: Schema) -> Schema:
    """Plain values of a few types, and anything else by `otherwise`."""
    by_type = dict(cases)
    return Schema(
        lambda value: by_type.get(type(value), otherwise).encode(value),
        lambda data: by_type.get(type(data), otherwise).decode(data),
    )


class Field(NamedTuple):
    """A record's field, where a plain schema does not say enough.

    Attributes:
        default: What a file without the field means; this value is not written. A field that is added with one needs
            no new version of the format.
        attribute: Its name in the code, if that is not its key in the file.
    """

    schema: Schema
    default: Any = _REQUIRED
    attribute: str = ""


def record(make: Callable[..., Any], /, *, ignore_unknown: bool = False, **fields: Schema | Field) -> Schema:
    """An object with these keys. It is read as `make(**attributes)`.

    An unknown key is refused: a later release may have added it, and to ignore it could change what the file means.
    """
    full = {key: field if isinstance(field, Field) else Field(field) for key, field in fields.items()}
    rows = [(key, field.attribute or key, *field.schema, field.default) for key, field in full.items()]

    def encode(item: Any) -> dict[str, Any]:
        data = {}
        for key, attribute, encode_field, _, default in rows:
            value = getattr(item, attribute)
            try:
                if default is _REQUIRED or value != default:
                    data[key] = encode_field(value)
            except Damage as damage:
                damage.keys.append(key)
                raise
        return data

    def decode(data: Any) -> Any:
        if not (expect(data, dict, "an object").keys() <= full.keys() or ignore_unknown):
            unknown = min(data.keys() - full.keys())
            raise Damage(f"it has the field {unknown!r:.40}, which may need a newer Explorer", whole_sentence=True)
        attributes = {}
        for key, attribute, _, decode_field, default in rows:
            if key not in data and default is _REQUIRED:
                raise Damage(f"it has no {key!r}", whole_sentence=True)
            try:
                attributes[attribute] = decode_field(data[key]) if key in data else default
            except Damage as damage:
                damage.keys.append(key)
                raise
        return make(**attributes)

    return Schema(encode, decode)


def tagged(key: str, cases: Mapping[str, tuple[type, Schema]]) -> Schema:
    """One of several records, told apart by the text under `key`."""
    by_type, tags = {kind: (tag, schema) for tag, (kind, schema) in cases.items()}, choice(*cases)

    def encode(item: Any) -> dict[str, Any]:
        tag, schema = by_type[type(item)]
        return {key: tag} | schema.encode(item)

    def decode(data: Any) -> Any:
        rest = dict(expect(data, dict, "an object"))
        return cases[tags.decode(rest.pop(key, None))][1].decode(rest)

    return Schema(encode, decode)
