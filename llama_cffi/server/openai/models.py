"""`/v1/models`."""

from pathlib import Path

from starlette.responses import Response

from llama_cffi.server.openai.common import JsonObject, router
from llama_cffi.server.protocol import CompactJsonResponse
from llama_cffi.server.request_context import CurrentRequestContext


@router.get("/models")
async def list_models(context: CurrentRequestContext) -> Response:
    """List the models, with the default model first, and then the aliases."""
    catalog = context.state.catalog
    paths = sorted(
        catalog.list_models().values(), key=lambda path: path.name != catalog.default_name
    )
    named_paths = {path.name: path for path in paths} | catalog.list_aliases()
    data = [
        _serialize_model(path) | {"id": name} for name, path in named_paths.items() if path.exists()
    ]
    return CompactJsonResponse({"object": "list", "data": data})


@router.get("/models/{model}")
async def retrieve_model(model: str, context: CurrentRequestContext) -> Response:
    return CompactJsonResponse(
        _serialize_model(context.state.catalog.find_model_or_substitute(model))
    )


def _serialize_model(path: Path) -> JsonObject:
    created = int(path.stat().st_mtime)
    return {"id": path.name, "object": "model", "created": created, "owned_by": "llama-cffi"}
