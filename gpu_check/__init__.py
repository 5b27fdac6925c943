"""Build, test and benchmark on a GPU machine that has no network. See docs/gpus.md."""
