"""A resumable batch job, from an input file of rows to an output file of results."""

from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from llama_cffi.batch import jsonl
from llama_cffi.batch.input_file import InputFile, InputLine
from llama_cffi.batch.output_file import JobId, OutputFile, open_output_file
from llama_cffi.batch.previous_output import PreviousOutput
from llama_cffi.batch.results import RowResult, check_defaults, sanitize_message
from llama_cffi.batch.rows import ALL_OPTIONS, OPTIONS_BY_KIND, BatchRow
from llama_cffi.batch.window import process_rows_in_order
from llama_cffi.errors import ArgumentError, BatchError, LibraryError
from llama_cffi.model import Model
from llama_cffi.options import LoadOptions
from llama_cffi.sampling import Sampling
from llama_cffi.sources import ModelFiles
from llama_cffi.sources.identity import compute_content_hash

MAX_ID_LENGTH = 2**16  # characters of JSON
_ROW_KEYS = ALL_OPTIONS.union(OPTIONS_BY_KIND)


type _LineErrors = Iterator[tuple[int, str | None]]


class BatchJob:
    """Processes the lines that have no result yet. The counts include earlier runs."""

    def __init__(
        self,
        source: InputFile,
        output: OutputFile,
        previous: PreviousOutput | None,
        passthrough_keys: Sequence[str],
    ) -> None:
        self._source, self._output, self._previous = source, output, previous
        self._passthrough_keys = passthrough_keys
        # The number and hash of each submitted line, and the values that its record copies from it.
        self._pending_lines: deque[tuple[int, str, dict[str, Any]]] = deque()
        self.has_openai_format = source.has_openai_format()
        self.line_count = source.line_count
        self.completed_count = self.failed_count = 0
        for record in output.read_completed_records(iter(source)):
            self._update_counts(record)

    def run(self, model: Model, sampling: Sampling, defaults: dict[str, Any]) -> _LineErrors:
        """Process the remaining lines, yielding each one's number and error once it is written."""
        if defaults.keys() & OPTIONS_BY_KIND["messages"] or sampling != model.default_sampling:
            check_defaults(model, sampling, "messages", defaults)
        if defaults.keys() & OPTIONS_BY_KIND["embed"]:
            check_defaults(model, sampling, "embed", defaults)

        def parse_row(line: InputLine) -> BatchRow | RowResult:
            values, result = self._parse_line(line, _ROW_KEYS)
            return result or BatchRow.from_mapping(values, defaults, len(line.text or ""))

        lines = self._iterate_remaining_lines()
        return self._write_results(process_rows_in_order(model, sampling, lines, parse_row))

    def run_openai_lines(self, model: str | None, load_options: LoadOptions) -> _LineErrors:
        """As `run`, for an input in OpenAI's batch format. It loads the model itself."""
        try:
            from llama_cffi.batch.openai_lines import OPENAI_KEYS, process_openai_lines
        except ModuleNotFoundError as error:
            raise LibraryError(
                f"OpenAI batch lines need {error.name}; "
                "in llama-cffi's clone, run: pip install '.[server]'"
            ) from None

        parse_line = partial(self._parse_line, known_keys=OPENAI_KEYS)
        lines = self._iterate_remaining_lines()
        return self._write_results(process_openai_lines(model, load_options, lines, parse_line))

    def _iterate_remaining_lines(self) -> Iterator[InputLine]:
        resumed_count = self.completed_count
        for index, line in enumerate(self._source):
            if index >= resumed_count:
                yield line
            elif self._previous:  # equal lines use their results in turn, also across a resume
                self._previous.pop_result(line)

    def _parse_line(
        self, line: InputLine, known_keys: Collection[str]
    ) -> tuple[dict[str, Any], RowResult | None]:
        """Return the values that describe the line's request, and its previous result, if any."""
        copied: dict[str, Any] = {}
        self._pending_lines.append((line.number, line.compute_hash(), copied))
        values = line.parse_object()
        if "id" in values and not self.has_openai_format:
            copied["id"] = _validate_id(values.pop("id"))
        if inputs := {key: values[key] for key in self._passthrough_keys if key in values}:
            jsonl.serialize_input("a --pass-through value", inputs)
            copied["input"] = inputs
        values = {k: v for k, v in values.items() if k in known_keys or k not in inputs}
        if result := self._previous and self._previous.pop_result(line):
            result.pop("input", None)
        return values, result or None

    def _write_results(self, results: Generator[RowResult]) -> _LineErrors:
        with closing(results):
            for result in results:
                number, line_hash, copied = self._pending_lines.popleft()
                self._output.append(number, copied | result | {"line_hash": line_hash})
                self._update_counts(result)
                if isinstance(error := result.get("error"), dict):
                    error = sanitize_message(error["message"])
                yield number, error

    def _update_counts(self, record: Mapping[str, Any]) -> None:
        self.completed_count += 1
        self.failed_count += bool(record.get("error"))


@contextmanager
def open_job(
    source: Path,
    output: Path,
    *,
    model_files: Sequence[ModelFiles],
    options: object,
    passthrough_keys: Sequence[str] = (),
    previous_path: Path | None = None,
) -> Iterator[BatchJob]:
    """Lock `output` and yield the job, which resumes only with the same input and arguments.

    `options` is a JSON value with every setting that affects the results. The successful results
    in the output at `previous_path` are copied instead of being recomputed.
    """
    try:
        input_file = InputFile(source)
        for name, path in {"the input": source, "the output to retry": previous_path}.items():
            if path and output.exists() and output.samefile(path):
                raise BatchError(f"{output} is {name}; choose another output path")
        content_hashes = [compute_content_hash(files) for files in model_files]
        fingerprints = [files.fingerprint() for files in model_files]

        def build_job_ids(options: object) -> list[JobId]:
            return [
                JobId.from_parts(input_file.digest, content_hashes, options),
                JobId.from_parts(input_file.digest, fingerprints, options, version=1),
            ]

        with ExitStack() as files:
            previous = None
            if previous_path:
                file = files.enter_context(previous_path.open("rb"))
                previous = PreviousOutput(file, build_job_ids(options))
            if previous or passthrough_keys:
                options = [options, sorted(passthrough_keys), previous and previous.digest]
            output_file = files.enter_context(open_output_file(output, build_job_ids(options)))
            yield BatchJob(input_file, output_file, previous, passthrough_keys)
    except BrokenPipeError:  # raised by standard error, not by one of the files
        raise
    except OSError as error:
        raise BatchError(f"cannot access {error.filename or output}: {error.strerror}") from None


def _validate_id(value: Any) -> Any:
    if len(jsonl.serialize_input("the id", value)) > MAX_ID_LENGTH:
        raise ArgumentError(f"the id has more than {MAX_ID_LENGTH:,} characters")
    return value
