from llama_cffi.cli import main

main(prog_name="llama-cffi")
