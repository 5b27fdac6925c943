"""`llama-cffi quantize`."""

from typing import Any

import click


@click.command()
@click.argument("source")
@click.argument("output")
@click.argument("quant", default="Q4_K_M")
@click.option("--requantize", is_flag=True, help="Accept weights that are already quantized.")
@click.option("--pure", is_flag=True, help="Give every matrix the same type.")
@click.option("--overwrite", is_flag=True, help="Replace OUTPUT if it exists.")
@click.option("--threads", type=int, help="Default: one per core.")
def quantize(source: str, output: str, quant: str, **options: Any) -> None:
    """Write SOURCE to OUTPUT as QUANT, which is Q4_K_M unless given."""
    from llama_cffi import quantizing
    from llama_cffi.sources.progress_bar import ProgressBar

    with ProgressBar(total=1.0, bar_format="{l_bar}{bar}| {elapsed}", disable=None) as bar:
        quantizing.quantize(
            source, output, quant, progress=lambda fraction: bar.update(fraction - bar.n), **options
        )
