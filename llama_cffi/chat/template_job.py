"""The worker of `template_workers`. Its first request compiles a template; later ones render."""

import json
import sys
from importlib.util import find_spec, module_from_spec

MAX_OUTPUT = 64 * 2**20

# Skip the package's __init__: templates need no logging, and initializing a GPU is slow.
_package = find_spec("llama_cffi._native")
assert _package
sys.modules.setdefault(_package.name, module_from_spec(_package))

from llama_cffi._native.library import ffi, lib  # noqa: E402

_template = ffi.new("shim_chat_template **")


def handle_request(request: bytes) -> tuple[str | None, str]:
    """Return the error message of `request` or None, and its JSON response."""
    if _template[0]:
        reply = lib.shim_chat_render(_template[0], request, ffi.NULL)
    else:
        reply = lib.shim_chat_compile(request, _template)
    text = ffi.string(reply, MAX_OUTPUT)
    if len(text) == MAX_OUTPUT:
        return f"its output exceeds {MAX_OUTPUT >> 20} MiB", ""
    return json.loads(text).get("error"), text.decode()
