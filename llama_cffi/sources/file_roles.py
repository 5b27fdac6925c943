"""The role of a GGUF file in a repository or a directory, from its name."""

import re
from pathlib import PurePosixPath
from typing import Literal

type FileRole = Literal["model", "projector", "draft_sidecar", "imatrix"]

# Case-sensitive, as in llama.cpp: "Qwen-MTP-Q8_0.gguf" is a main model with a built-in MTP head.
_DRAFT_SIDECAR_KEYWORDS = ("mtp-", "dflash-", "eagle3-", "dspark-")
_IMATRIX_PATTERN = re.compile(r"(^|\W)imatrix\.gguf$")


def get_file_role(path: str) -> FileRole:
    """Classify a GGUF file by the last component of `path`. Only a "model" runs by itself."""
    name = PurePosixPath(path).name
    if "mmproj" in name.lower():
        return "projector"
    if any(keyword in name for keyword in _DRAFT_SIDECAR_KEYWORDS):
        return "draft_sidecar"
    return "imatrix" if _IMATRIX_PATTERN.search(name.lower()) else "model"
