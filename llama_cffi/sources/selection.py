"""Selection of a model's files from a Hugging Face repository, as in llama.cpp's `-hf`."""

import re
from itertools import chain

from llama_cffi.errors import DownloadError
from llama_cffi.sources.file_roles import FileRole, get_file_role
from llama_cffi.sources.remote import HuggingFace
from llama_cffi.sources.shards import list_shard_names

PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")

_QUANT_PATTERN = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?"
    r"(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|F8_E4M3|MXFP4(?:_MOE)?|NVFP4)"
    r"(?![A-Z0-9])"
)


def list_candidates(files: list[str], role: FileRole) -> list[str]:
    """Return the first shard of every GGUF file that has `role`, in name order."""
    ggufs = {_get_first_shard_name(file) for file in files if file.lower().endswith(".gguf")}
    return sorted(file for file in ggufs if get_file_role(file) == role)


def select_files(source: HuggingFace, files: list[str]) -> list[str]:
    """Return every shard of the model that `source` selects from `files`."""
    shards = list_shard_names(source.file or _select_by_quant(source, files))
    for number, shard in enumerate(shards, 1):
        if shard in files:
            continue
        reason = f"shard {number} of {len(shards)} is missing: {shard!r}"
        if shard == source.file:
            ggufs = list_candidates(files, "model") + list_candidates(files, "projector")
            reason = f"there is no such file; the repository has {_format_names(ggufs)}"
        raise create_download_error(source, reason)
    return shards


def create_download_error(source: HuggingFace, reason: str) -> DownloadError:
    return DownloadError(f"cannot download {source.name}: {reason}")


def _select_by_quant(source: HuggingFace, files: list[str]) -> str:
    if source.sidecar:
        role = f"{source.sidecar} sidecar"
        sidecars = list_candidates(files, "draft_sidecar")
        candidates = [file for file in sidecars if f"{source.sidecar}-" in file.rpartition("/")[2]]
    else:
        role = "projector" if source.projector else "model"
        candidates = list_candidates(files, "projector" if source.projector else "model")
    for quant in [source.quant.upper()] if source.quant else PREFERRED_QUANTS:
        if match := _find_by_quant(candidates, quant):
            return match
    if candidates and not source.quant:
        return candidates[0]
    if candidates:
        available = sorted({_parse_quant(file) or file for file in candidates})
        reason = f"there is no such {role}; the repository has {_format_names(available)}"
    else:
        reason = f"the repository has no GGUF {role}"
    sidecars = list_candidates(files, "draft_sidecar") if role == "model" else []
    if sidecars:
        reason += f" (draft sidecars such as {sidecars[0]} are not models)"
    raise create_download_error(source, reason)


def _find_by_quant(files: list[str], quant: str) -> str | None:
    """Return the first file whose own tag is `quant`, else the first that mentions `quant`."""
    tag_pattern = re.compile(rf"(^|[-./]){re.escape(quant)}[-.]", re.IGNORECASE)
    exact = (file for file in files if _parse_quant(file) == quant)
    dynamic = (file for file in files if _parse_quant(file) == f"UD-{quant}")
    return next(chain(exact, dynamic, filter(tag_pattern.search, files)), None)


def _parse_quant(file: str) -> str:
    return str(["", *_QUANT_PATTERN.findall(file.upper())][-1])


def _get_first_shard_name(file: str) -> str:
    return re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-00001\1", file)


def _format_names(names: list[str]) -> str:
    return ", ".join(names) or "no GGUF files"
