"""Rows of Parquet and Arrow data, with the values that the same rows have in JSON."""

import datetime
import decimal
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow
from pyarrow import types


def arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        fields = [field for field in batch.schema if not _is_plain(field.type)]
        for row in batch.to_pylist():
            yield row | {field.name: _as_json(row[field.name], field.type) for field in fields}


def scalar_as_json(value: Any) -> Any:
    """Undoes type inference, which turns 4 into 4.0 beside a float or a null, and date-like text into a date."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    return value


def _is_plain(kind: Any) -> bool:
    """True of text and token ids, which are most of the data and need no conversion."""
    if types.is_list(kind) or types.is_large_list(kind):
        return _is_plain(kind.value_type)
    return bool(types.is_integer(kind) or types.is_string(kind) or types.is_large_string(kind))


def _as_json(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if types.is_struct(kind):
        # Arrow gives each object the keys of all the others, as nulls. A tool call must not learn those.
        return {f.name: _as_json(value[f.name], f.type) for f in kind if value[f.name] is not None}
    if types.is_map(kind):
        return {str(key): _as_json(inner, kind.item_type) for key, inner in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json(inner, kind.value_type) for inner in value]
    if types.is_float32(kind):
        value = float(str(np.float32(value)))  # 0.1, not 0.10000000149
    return scalar_as_json(value)
