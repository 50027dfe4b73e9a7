"""Tables whose rows name their own fields: JSON, Arrow and those in memory, with any dialogues nested in them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from qmtl.data.schema import folded
from qmtl.data.text_files import json_values
from qmtl.errors import UserError

TURNS = ("messages", "turns", "utterances", "dialogue", "dialog", "conversation", "conversations")
Records = Iterator[tuple[int, Any]]


def json_records(path: Path, encoding: str | None) -> Records:
    values = json_values(path, encoding)
    first = list(islice(values, 2))
    return enumerate(_document(first[0][1]), 1) if len(first) == 1 else chain(first, values)


def _document(value: Any) -> Iterable[Any]:
    """The records in a file's only value: a list of them, one of them, or an object that holds them under keys."""
    if not isinstance(value, dict) or _turns_field(value):
        return value if isinstance(value, list) else [value]
    if value and all(isinstance(item, dict) for item in value.values()):
        return ({"id": key, **item} for key, item in value.items())
    lists = {key: items for key, items in value.items() if _holds_records(items) and folded(key) != "context"}
    if len(lists) < 2:
        return next(iter(lists.values()), [value])
    if "train" in lists:
        return (_with({"split": key}, item) for key, items in lists.items() for item in items)
    return lists.values()  # dialogues, by name


def _holds_records(value: Any) -> bool:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    return isinstance(value, list) and isinstance(first, dict)


def _with(fields: dict[str, Any], record: Any) -> dict[str, Any]:
    return {**fields, **(record if isinstance(record, dict) else {"turns": record})}


def _turns_field(record: Mapping[Any, Any]) -> Any:
    lists = (name for name, value in record.items() if isinstance(value, list) and folded(str(name)) in TURNS)
    return next((name for name in lists if all(isinstance(turn, str | Mapping) for turn in record[name])), None)


def nested_turns(record: Any) -> list[Any] | None:
    """The turns, if the record is a whole dialogue. What it says of the whole, such as a label, goes to the last."""
    if isinstance(record, list | tuple):
        return list(record) if all(isinstance(turn, str | Mapping) for turn in record) else None
    if not isinstance(record, Mapping) or (field := _turns_field(record)) is None:
        return None
    turns = [{"text": turn} if isinstance(turn, str) else dict(turn) for turn in record[field]]
    for name, value in record.items():
        if name == field or not turns:
            continue
        if isinstance(value, list) and len(value) == len(turns):  # a value for each turn
            for turn, item in zip(turns, value, strict=True):
                turn.setdefault(name, item)
        else:
            turns[-1].setdefault(name, value)
    return turns


def held_records(table: Any) -> Records:
    if hasattr(table, "iterrows"):  # a DataFrame iterates over its column names, and has several kinds of "missing"
        table = table.astype(object).where(table.notna(), None).to_dict("records")
    elif hasattr(table, "features"):
        table = _named_labels(table.features, table.with_format("arrow").iter(1024))
    elif isinstance(table, Mapping) or not isinstance(table, Iterable):
        raise UserError(f"expected a file, a DataFrame, a Dataset or a list of rows, not a {type(table).__name__}")
    return enumerate(table, 1)


def arrow_records(path: Path) -> Records:
    import datasets
    import pyarrow.parquet

    try:
        if path.is_dir():
            return held_records(datasets.Dataset.load_from_disk(str(path)))
        file = pyarrow.parquet.ParquetFile(path)
        features = datasets.Features.from_arrow_schema(file.schema_arrow)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is neither a Parquet file nor one split saved by `datasets`: {error}") from error
    return enumerate(_named_labels(features, file.iter_batches(256)), 1)


def _named_labels(features: Mapping[str, Any], batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    def cell(feature: Any, value: Any) -> Any:
        if isinstance(value, list) and hasattr(getattr(feature, "feature", None), "names"):
            return [cell(feature.feature, item) for item in value]
        if hasattr(feature, "names"):  # a ClassLabel
            return feature.names[value] if value is not None and value >= 0 else None
        return value

    for record in chain.from_iterable(batch.to_pylist() for batch in batches):
        yield {name: cell(feature, record[name]) for name, feature in features.items()}
