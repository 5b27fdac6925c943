"""Model discovery. A requested name is only compared with file names, never used as a path."""

import os
import re
from pathlib import Path

from llama_cffi import sources
from llama_cffi.errors import ArgumentError
from llama_cffi.options import LoadOptions
from llama_cffi.server.errors import ApiError
from llama_cffi.server.settings import Settings
from llama_cffi.sources.file_roles import get_file_role
from llama_cffi.sources.shards import list_shard_names, strip_shard_suffix

_ANY_NAME = "*"
_NON_FAMILY_WORD = re.compile(r"mmproj|model|ud|b?fp?(16|32)|i?q\d\w*|tq\d\w*|mxfp4\w*")


class ModelCatalog:
    """Scans the model directory on each call, so files can be added and removed while serving."""

    def __init__(self, settings: Settings) -> None:
        self._directory = None if settings.models is None else Path(settings.models)
        self._default_path = self._resolve_default(settings.default_model)
        self._aliases = {
            alias: self._require_model(f"aliases[{alias!r}]", name)
            for alias, name in settings.aliases.items()
        }
        for alias in self._aliases:
            if _find_file(self.list_models(), alias):
                raise ArgumentError(f"the alias {alias!r} is already the name of a model")
        self._model_options = {
            self._require_model("model_options", name): options
            for name, options in settings.model_options.items()
        }

    @property
    def default_name(self) -> str | None:
        return self._default_path.name if self._default_path else None

    def list_models(self) -> dict[str, Path]:
        """Return the paths by file name, sorted, without sidecar files and non-first shards."""
        paths = {name: path for name, path in self._list_files().items() if _is_model(name)}
        if self._default_path:
            paths[self._default_path.name] = self._default_path
        return dict(sorted(paths.items()))

    def list_aliases(self) -> dict[str, Path]:
        return {alias: path for alias, path in self._aliases.items() if alias != _ANY_NAME}

    def get_model_options(self, path: Path) -> LoadOptions:
        """Return the options that override the server's `load_options` for this model."""
        return self._model_options.get(path, {})

    def find_model(self, name: str | None) -> Path:
        """Return the path for a model name (`.gguf` is optional) or alias, or the default's."""
        if not name:
            if not self._default_path:
                raise ArgumentError("model is required, because this server has no default model")
            return self._default_path
        paths = self.list_models()
        if path := _find_file(paths, name) or self._aliases.get(name):
            return path
        message = (
            f"there is no model named {name[:200]!r}; add an alias (--alias NAME=MODEL), "
            f"or use one of: {', '.join([*paths, *self.list_aliases()])}"
        )
        raise ApiError(404, "model_not_found", message, "model")

    def find_model_or_substitute(self, name: str | None) -> Path:
        """As `find_model`, but an unknown name selects the alias "*", or else the only model."""
        try:
            return self.find_model(name)
        except ApiError, ArgumentError:
            paths = list(self.list_models().values())
            if substitute := self._aliases.get(_ANY_NAME, paths[0] if len(paths) == 1 else None):
                return substitute
            raise

    def _require_model(self, setting: str, name: str) -> Path:
        if path := _find_file(paths := self.list_models(), name):
            return path
        raise ArgumentError(f"{setting} names {name!r}, but the models are: {', '.join(paths)}")

    def _resolve_default(self, source: str | os.PathLike[str] | None) -> Path | None:
        if source is None:
            return None if self._directory else Path(sources.resolve(None))
        files = self._list_files()
        path = _find_file(files, os.fspath(source)) or Path(sources.resolve(source))
        if path.name in files and not path.samefile(files[path.name]):
            raise ArgumentError(
                f"default_model {str(path)!r} would hide the other {path.name!r} in models; "
                "rename one of them"
            )
        return path

    def _list_files(self) -> dict[str, Path]:
        return _list_gguf_files(self._directory) if self._directory else {}


def find_projector(model: Path) -> Path | None:
    """Return the `mmproj` file beside `model` whose name matches apart from the quantisation.

    A generically named one, such as `mmproj-F16.gguf`, matches if the directory has one family.
    """
    files = _list_gguf_files(model.parent)
    projectors = {
        _get_model_family(name): path
        for name, path in files.items()
        if get_file_role(name) == "projector"
    }
    has_one_family = len({_get_model_family(name) for name in files if _is_model(name)}) == 1
    generic_projector = projectors.get(()) if has_one_family else None
    return projectors.get(_get_model_family(model.name), generic_projector)


def _list_gguf_files(directory: Path) -> dict[str, Path]:
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError:  # the directory was removed while serving
        return {}
    return {
        entry.name: directory / entry.name
        for entry in entries
        if entry.name.endswith(".gguf") and not entry.name.startswith(".") and entry.is_file()
    }


def _find_file(files: dict[str, Path], name: str) -> Path | None:
    return files.get(name) or files.get(f"{name}.gguf")


def _is_model(name: str) -> bool:
    return get_file_role(name) == "model" and name == list_shard_names(name)[0]


def _get_model_family(name: str) -> tuple[str, ...]:
    stem = strip_shard_suffix(name).lower().removesuffix(".gguf")
    words = re.split(r"[-.]|_(?=i?q\d|b?f\d\d|mmproj)|(?<=mmproj)_", stem)
    return tuple(word for word in words if not _NON_FAMILY_WORD.fullmatch(word))
