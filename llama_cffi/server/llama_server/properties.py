"""`/props`."""

from dataclasses import fields
from importlib.metadata import version

from fastapi import APIRouter
from starlette.responses import Response

from llama_cffi.server import model_internals
from llama_cffi.server.protocol import CompactJsonResponse
from llama_cffi.server.request_context import CurrentRequestContext

router = APIRouter(tags=["llama-server"])


@router.get("/props")
async def get_properties(context: CurrentRequestContext, model: str = "") -> Response:
    loaded = await context.acquire_model_or_substitute(model, sequence_count=0)
    sampling, tokenizer = loaded.default_sampling, loaded.tokenizer
    params = {
        field.name: getattr(sampling, field.name)
        for field in fields(sampling)
        if field.name not in ("logit_bias", "processors", "seed")
    }
    modalities = model_internals.get_modalities(loaded)
    bos_text, eos_text = (
        "" if token is None else tokenizer.piece(token).decode(errors="replace")
        for token in (tokenizer.bos, tokenizer.eos)
    )
    return CompactJsonResponse(
        {
            "default_generation_settings": {
                "n_ctx": loaded.n_ctx,
                "params": params | {"seed": -1, "n_predict": -1},
            },
            "total_slots": model_internals.get_max_running_requests(loaded),
            "model_alias": context.model_name,
            "model_path": context.model_name,  # clients never learn the server's directories
            "chat_template": model_internals.get_chat_template(loaded),
            "bos_token": bos_text,
            "eos_token": eos_text,
            "modalities": {"vision": "image" in modalities, "audio": "audio" in modalities},
            "build_info": f"llama-cffi {version('llama-cffi')}",
            "is_sleeping": False,
        }
    )
