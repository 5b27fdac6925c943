"""The subprocess side of `validation`."""

from llama_cffi._native import lib


def handle_request(path: bytes) -> int:
    return int(lib.shim_lay_out_projector(path))
