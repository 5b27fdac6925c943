"""Selection of a repository's files by quantization, and the roles of file names."""

import pytest

from llama_cffi import DownloadError
from llama_cffi.sources import HuggingFace
from llama_cffi.sources.file_roles import get_file_role
from llama_cffi.sources.selection import select_files

FILES = [
    "README.md",
    "imatrix.gguf",
    "m-BF16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_0_4_4.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.f16.gguf",
    "m_q4_k_m.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "Q8_0/m-00001-of-00002.gguf",
    "m-Q6_K-00002-of-00002.gguf",
    "mmproj-F16.gguf",
    "mmproj-Q8_0.gguf",
]


def select_for_suffix(suffix, files=FILES):
    return select_files(HuggingFace.parse(f"hf:owner/repo{suffix}"), files)


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", ["m_q4_k_m.gguf"]),
        (":F16", ["m.f16.gguf"]),
        ("@v2:bf16", ["m-BF16.gguf"]),
        (":Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (":q8_0", ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]),
        (":m-IQ4_XS.gguf", ["m-IQ4_XS.gguf"]),
        (":mmproj", ["mmproj-Q8_0.gguf"]),
        (":mmproj:f16", ["mmproj-F16.gguf"]),
        (":mmproj-F16.gguf", ["mmproj-F16.gguf"]),
    ],
)
def test_selection_by_suffix(suffix, expected):
    assert select_for_suffix(suffix) == expected


def test_default_falls_back_to_q8_0_then_first_file():
    assert select_for_suffix("", ["a-F16.gguf", "b-Q8_0.gguf"]) == ["b-Q8_0.gguf"]
    assert select_for_suffix("", ["z.gguf", "imatrix.gguf", "mmproj.gguf", "y.gguf"]) == ["y.gguf"]


@pytest.mark.parametrize("quant", ["Q4_K", "Q4_0", "Q4_XS", "K_M", "16"])
def test_partial_quant_is_rejected_with_available_quants(quant):
    with pytest.raises(DownloadError, match="has BF16, F16, IQ4_XS, Q4_0_4_4, Q4_K_M, Q6_K, Q8_0"):
        select_for_suffix(f":{quant}")


@pytest.mark.parametrize("prefix", ["mtp-", "dflash-", "eagle3-", "dspark-"])
def test_draft_sidecar_is_not_selected_as_the_model(prefix):
    files = ["model-Q8_0.gguf", *(f"{prefix}model-{q}.gguf" for q in ("Q4_0", "Q4_K_M", "Q8_0"))]
    assert select_for_suffix("", files) == select_for_suffix(":Q8_0", files) == files[:1]
    with pytest.raises(DownloadError, match=r"no such model; the repository has Q8_0 \(draft"):
        select_for_suffix(":Q4_0", files)
    assert select_for_suffix(f":{files[1]}", files) == [files[1]]


@pytest.mark.parametrize(
    ("quant", "files", "expected"),
    [
        ("F16", ["b-F16.gguf", "a-F16.gguf"], "a-F16.gguf"),
        ("F16", ["a-F16-Q8_0.gguf", "b-F16.gguf"], "b-F16.gguf"),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf", "n-Q4_K_XL.gguf"], "n-Q4_K_XL.gguf"),
        ("small", ["m-Large.gguf", "m-Small.gguf"], "m-Small.gguf"),
        ("Q4_0", ["m-Q4_0-from-BF16.gguf"], "m-Q4_0-from-BF16.gguf"),
    ],
)
def test_first_closest_match_is_selected(quant, files, expected):
    assert select_for_suffix(f":{quant}", files) == [expected]


@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash"])
def test_draft_sidecar_is_selected_by_kind_and_quant(kind):
    prefixes, quants = ("", "dflash-", "eagle3-", "mtp-"), ("BF16", "Q8_0")
    files = [f"{prefix}m-{quant}.gguf" for prefix in prefixes for quant in quants]
    assert select_for_suffix(f":{kind}", files) == [f"{kind}-m-Q8_0.gguf"]
    assert select_for_suffix(f":{kind.upper()}:bf16", files) == [f"{kind}-m-BF16.gguf"]
    assert HuggingFace("a/b", "bf16", sidecar=kind).name == f"hf:a/b:{kind}:BF16"
    with pytest.raises(DownloadError, match=f"no GGUF {kind} sidecar"):
        select_for_suffix(f":{kind}", [file for file in files if kind not in file])


def test_selection_errors():
    for suffix, files, message in [
        (":Q6_K", FILES, "shard 1 of 2 is missing"),
        (":mmproj", ["m.gguf"], "no GGUF projector"),
        (":x.gguf", ["m.gguf"], "no such file; the repository has m.gguf"),
        ("", ["mtp-m.gguf"], r"no GGUF model \(draft sidecars such as mtp-m.gguf"),
    ]:
        with pytest.raises(DownloadError, match=message):
            select_for_suffix(suffix, files)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("model-Q8_0.gguf", "model"),
        ("mtp-builds/model-MTP-Q8_0.gguf", "model"),
        ("model-imatrix-Q4_0.gguf", "model"),
        ("model.MMPROJ-f16.gguf", "projector"),
        ("model-mtp-Q8_0.gguf", "draft_sidecar"),
        ("Q8_0/eagle3-model.gguf", "draft_sidecar"),
        ("model.imatrix.gguf", "imatrix"),
    ],
)
def test_file_role(path, expected):
    assert get_file_role(path) == expected
