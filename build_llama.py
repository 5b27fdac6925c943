"""Fetch and compile llama.cpp. `pip install .` does the same, but hides the progress."""

import argparse
import os

from build_support import exit_on_error, print_status
from build_support.bump import bump_pin, rewrite_cdef
from build_support.libraries import build_libraries
from build_support.source import PIN, find_source


def build_and_print_directory() -> None:
    print_status(f"the libraries are in {build_libraries(find_source())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(run=build_and_print_directory)
    commands = parser.add_subparsers(title="other commands")
    commands.add_parser("cdef", help="rewrite _cdef.h from the headers").set_defaults(
        run=rewrite_cdef
    )
    bump_parser = commands.add_parser(
        "bump", help="update the pinned commit and list the API changes"
    )
    bump_parser.set_defaults(run=bump_pin)
    bump_parser.add_argument("-c", "--commitish", required=True, help="a tag, branch or commit")
    bump_parser.add_argument(
        "repository",
        nargs="?",
        default=os.environ.get("LLAMA_CFFI_SOURCE") or PIN["repository"],
        help="a git URL or a checkout; default: LLAMA_CFFI_SOURCE, or the repository in pin.toml",
    )
    arguments = vars(parser.parse_args())
    with exit_on_error():
        arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
