"""Generate the cffi declarations in llama_cffi/_cdef.h from llama.cpp's headers."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pycparser import CParser, c_ast  # type: ignore[import-untyped]
from pycparser.c_generator import CGenerator  # type: ignore[import-untyped]

from build_support import PACKAGE
from build_support.toolchain import get_compiler_command

CDEF = PACKAGE / "_cdef.h"
INCLUDE_DIRECTORIES = ("include", "ggml/include", "tools/mtmd")
HEADERS = ("llama.h", "mtmd.h", "mtmd-helper.h", "gguf.h")

# From ggml, only these functions are bound, plus the types that bound declarations refer to.
_GGML_FUNCTIONS = re.compile(
    r"ggml_(version|commit|log_set|type_name|type_size|blck_size|row_size"
    r"|threadpool_params_default|backend_load_all_from_path|backend_buft_name"
    r"|backend_(dev_init|free)"
    r"|backend_dev_(count|get|by_name|by_type|name|description|memory|type|backend_reg|buffer_type)"
    r"|backend_reg_(count|get|by_name|name|dev_count|dev_get|get_proc_address))"
)
_OPAQUE_TYPES = {"ggml_tensor"}
_SYSTEM_HEADERS = ("stdbool.h", "stddef.h", "stdint.h", "stdio.h")
_SYSTEM_TYPES = ["bool", "size_t", "FILE"]
_SYSTEM_TYPES += [f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def generate_declarations(tree: Path) -> str:
    """Return the contents of _cdef.h for the llama.cpp source in `tree`."""
    system_typedefs = "".join(f"typedef int {name};" for name in _SYSTEM_TYPES)
    nodes = CParser().parse(system_typedefs + _preprocess_headers(tree))
    declarations = {_format_declaration(node): node for node in nodes.ext[len(_SYSTEM_TYPES) :]}
    selected = {text for text, node in declarations.items() if _should_bind(node)}
    types = {
        text: set(_list_declared_types(node)) - _OPAQUE_TYPES for text, node in declarations.items()
    }
    while True:
        identifiers = set(re.findall(r"\w+", " ".join(selected)))
        referenced = {text for text, names in types.items() if names & identifiers} - selected
        if not referenced:
            break
        selected |= referenced
    macros = _preprocess_headers(tree, "-dM")
    constants = re.findall(r"^#define (LLAMA_\w+) (?:-?\d|LLAMA_)", macros, re.M)
    lines = ["// Written by `python build_llama.py cdef`. Do not edit."]
    lines += [f"#define {name} ..." for name in sorted(constants)]
    lines += [text for text in declarations if text in selected]
    return "\n".join(lines) + "\n"


def _preprocess_headers(tree: Path, *flags: str) -> str:
    """Return the preprocessed HEADERS. System headers are replaced with empty stubs."""
    with tempfile.TemporaryDirectory() as stub_directory:
        for name in _SYSTEM_HEADERS:
            Path(stub_directory, name).touch()
        command = [*get_compiler_command("CC"), "-E", "-nostdinc", "-D__attribute__(x)=", *flags]
        command += [f"-I{stub_directory}"]
        command += [f"-I{tree / directory}" for directory in INCLUDE_DIRECTORIES]
        includes = "".join(f'#include "{name}"\n' for name in HEADERS)
        return "\n" + subprocess.check_output([*command, "-x", "c", "-"], input=includes, text=True)


def _format_declaration(node: c_ast.Node) -> str:
    text: str = CGenerator().visit(node)
    return re.sub(r" *\n\s*\{", " {", text.removeprefix("extern ")) + ";"


def _should_bind(node: c_ast.Node) -> bool:
    is_in_bound_header = Path(node.coord.file).name in HEADERS
    is_function = isinstance(node, c_ast.Decl) and isinstance(node.type, c_ast.FuncDecl)
    return is_in_bound_header or (is_function and bool(_GGML_FUNCTIONS.fullmatch(node.name)))


def _list_declared_types(node: c_ast.Node) -> Iterator[str]:
    if isinstance(node, c_ast.Typedef):
        yield node.name
    elif isinstance(node, c_ast.Decl) and isinstance(node.type, c_ast.Struct | c_ast.Enum):
        yield node.type.name
