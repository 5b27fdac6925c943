import re

import pytest

from build_support import cdef
from build_support.source import BUILD_PATHS, fetch_pinned_tree
from llama_cffi.native import lib


def test_declarations_match_pinned_headers():
    expected = cdef.generate_declarations(fetch_pinned_tree(BUILD_PATHS))
    assert cdef.CDEF.read_text() == expected, "run `python build_llama.py cdef`"


@pytest.mark.parametrize(
    ("header", "export_macro", "min_count"),
    [
        ("include/llama.h", "LLAMA_API", 200),
        ("tools/mtmd/mtmd.h", "MTMD_API", 30),
        ("tools/mtmd/mtmd-helper.h", "MTMD_API", 10),
        ("ggml/include/gguf.h", "GGML_API", 50),
    ],
)
def test_every_exported_function_is_bound(header, export_macro, min_count):
    """Parse the headers with a regex, independently of the generator."""
    text = (fetch_pinned_tree(BUILD_PATHS) / header).read_text()
    cpp_block = r"#ifdef __cplusplus(?s:.*?)#endif"
    code = re.sub(rf"{cpp_block}|//.*|/\*(?s:.*?)\*/|#.*", "", text)
    names = re.findall(rf"\b{export_macro}\b[^;(]*?(\w+)\s*\(", code)
    assert len(names) == code.count(export_macro) >= min_count
    assert [name for name in names if not callable(getattr(lib, name, None))] == []
