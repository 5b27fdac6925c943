"""Static files: the `www` directory, or else the playground."""

import os
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

_PLAYGROUND_DIRECTORY = Path(__file__).with_name("playground")
_PLAYGROUND_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"


class StaticFileApp(StaticFiles):
    """Serves no hidden files, and follows no symlink that leads outside the directory."""

    def __init__(self, www: str | os.PathLike[str] | None) -> None:
        super().__init__(directory=www or _PLAYGROUND_DIRECTORY, html=True)
        self._headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
        if not www:
            self._headers["Content-Security-Policy"] = _PLAYGROUND_POLICY

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in ("GET", "HEAD"):
            raise HTTPException(404)
        await super().__call__(scope, receive, send)

    async def get_response(self, path: str, scope: Scope) -> Response:
        if "\0" in path or any(part.startswith(".") for part in Path(path).parts):
            raise HTTPException(404)
        response = await super().get_response(path, scope)
        response.headers.update(self._headers)
        return response
