"""Predictors for Ray Data's `map_batches`."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor, DataBatch

from llama_cffi import checks
from llama_cffi.batch import jsonl
from llama_cffi.batch.results import RowResult, check_defaults
from llama_cffi.batch.rows import OPTIONS_BY_KIND, BatchRow, check_option_names, normalize_options
from llama_cffi.batch.window import process_rows_in_order
from llama_cffi.errors import ArgumentError
from llama_cffi.model import Model
from llama_cffi.options import LoadOptions, validate_options
from llama_cffi.ray.worker import apply_worker_thread_count
from llama_cffi.sampling import Sampling
from llama_cffi.sources import Source

_SCHEMA_OPTIONS = ("schema", "tools")


class _Predictor:
    _KIND: ClassVar[str]
    _DEFAULT_INPUT_COLUMN: ClassVar[str]
    # The types are explicit, so that a batch in which every row fails has the same schema.
    _OUTPUT_COLUMNS: ClassVar[Mapping[str, pa.DataType]]

    def __init__(
        self,
        model: Source | None = None,
        sampling: Sampling | None = None,
        *,
        column: str | None = None,
        options_column: str | None = None,
        prefix: str = "",
        load_options: LoadOptions | None = None,
        **options: Any,
    ) -> None:
        """Read the inputs from `column`, and prepend `prefix` to the output column names.

        `options` apply to every row, and a dict in `options_column` overrides them for its row.
        """
        if not isinstance(sampling, Sampling | None):
            raise checks.make_type_error("sampling", "a Sampling", sampling)
        if not isinstance(prefix, str):
            raise checks.make_type_error("prefix", "a string", prefix)
        check_option_names(options, OPTIONS_BY_KIND[self._KIND])
        self._source, self._sampling, self._defaults = model, sampling, normalize_options(options)
        self._column, self._options_column = column or self._DEFAULT_INPUT_COLUMN, options_column
        self._prefix = prefix
        self._load_options = validate_options(load_options or {}, LoadOptions)

    def __call__(self, batch: DataBatch) -> pa.Table:
        """Return `batch`, which may have any of Ray's formats, with the output columns added."""
        table = BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()
        for name in self._OUTPUT_COLUMNS:
            if (column := self._prefix + name) in table.column_names:
                raise ArgumentError(
                    f"the data already has a column {column!r}; pass a different prefix="
                )
        contents = _read_column(table, self._column)
        row_options = (
            _read_column(table, self._options_column)
            if self._options_column
            else [None] * len(table)
        )
        model, sampling = self._model_and_sampling
        items = zip(contents, row_options, strict=True)
        results = process_rows_in_order(model, sampling, items, self._parse_row)
        rows = list(map(self._flatten_result, results))
        for name, data_type in self._OUTPUT_COLUMNS.items():
            array = pa.array([row.get(name) for row in rows], data_type)
            table = table.append_column(self._prefix + name, array)
        return table

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model_and_sampling"}

    @cached_property
    def _model_and_sampling(self) -> tuple[Model, Sampling]:
        model = Model(self._source, **apply_worker_thread_count(self._load_options))
        sampling = (self._sampling or Sampling()).with_defaults(model.default_sampling)
        check_defaults(model, sampling, self._KIND, self._defaults)
        return model, sampling

    def _parse_row(self, item: tuple[Any, Any]) -> BatchRow:
        content, row_options = item
        if content is None:
            raise ArgumentError(f"{self._column} is null")
        options = {} if row_options is None else self._parse_row_options(row_options)
        if self._KIND == "messages" and isinstance(content, str):
            content = jsonl.parse(self._column, content)
        return BatchRow.from_mapping({**options, self._KIND: content}, self._defaults)

    def _parse_row_options(self, value: object) -> Mapping[str, Any]:
        column = str(self._options_column)
        if isinstance(value, str):
            options = jsonl.parse_object(column, value)
        elif isinstance(value, dict):
            options = value
            for name in _SCHEMA_OPTIONS:
                if isinstance(options.get(name), dict | list):
                    raise ArgumentError(
                        f"{column} must be JSON text to set {name}: Arrow merges the dicts of a "
                        "column, which reorders their keys and loses their nulls"
                    )
        else:
            raise checks.make_type_error(column, "a dict or JSON text", value)
        if self._KIND in options:
            raise ArgumentError(
                f"{column} must not set {self._KIND!r}, which is read from {self._column!r}"
            )
        return options

    def _flatten_result(self, result: RowResult) -> dict[str, Any]:
        return {**result, **result.get("usage", {})}


class Generate(_Predictor):
    """Completes the strings or token lists in the column "prompt"."""

    _KIND = _DEFAULT_INPUT_COLUMN = "prompt"
    _OUTPUT_COLUMNS: ClassVar = {
        "generated_text": pa.string(),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int64(),
        "completion_tokens": pa.int64(),
        "details": pa.string(),
        "error": pa.string(),
    }

    def _flatten_result(self, result: RowResult) -> dict[str, Any]:
        # Serialized as JSON text, because the structure varies between rows.
        details = {
            k: v for k, v in result.items() if k not in (*self._OUTPUT_COLUMNS, "text", "usage")
        }
        return super()._flatten_result(result) | {
            "generated_text": result.get("text"),
            "details": jsonl.serialize(details) if details else None,
        }


class Chat(Generate):
    """Replies to the conversations in the column "messages": lists of dicts, or JSON text."""

    _KIND = _DEFAULT_INPUT_COLUMN = "messages"


class Embed(_Predictor):
    """Embeds the strings or token lists in the column "text"."""

    _KIND, _DEFAULT_INPUT_COLUMN = "embed", "text"
    _OUTPUT_COLUMNS: ClassVar = {
        "embedding": pa.list_(pa.float32()),
        "prompt_tokens": pa.int64(),
        "dropped_tokens": pa.int64(),
        "error": pa.string(),
    }

    def _parse_row(self, item: tuple[Any, Any]) -> BatchRow:
        row = super()._parse_row(item)
        if str(row.options.get("pooling", "")).lower() == "none":
            raise ArgumentError(
                'pooling="none" is not supported: the column has one vector per row'
            )
        return row


def _read_column(table: pa.Table, column: str) -> list[Any]:
    if column not in table.column_names:
        raise ArgumentError(f"the data has no column {column!r}, only {table.column_names}")
    return list(map(_to_python_value, table[column].to_pylist()))


def _to_python_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):  # pandas and NumPy represent null as NaN
        return None
    if isinstance(value, dict):  # Arrow pads it with the other rows' keys, set to null
        return {
            key: converted
            for key, item in value.items()
            if (converted := _to_python_value(item)) is not None
        }
    return list(map(_to_python_value, value)) if isinstance(value, list) else value
