"""The dashboard's static files and the OpenAPI document."""

from fastapi import APIRouter, Request, Response

from orchestrator.api.openapi import build_openapi_document
from orchestrator.api.responses import create_json_response
from orchestrator.model.errors import NotFoundError
from orchestrator.web.assets import load_static_files, render_index_page

router = APIRouter(include_in_schema=False)

_STATIC_HEADERS = {"cache-control": "max-age=31536000, immutable"}


@router.get("/")
@router.get("/docs")
async def get_index_page() -> Response:
    return Response(render_index_page(), media_type="text/html")


@router.get("/static/{name:path}")
async def get_static_file(name: str) -> Response:
    if file := load_static_files().get(name):
        return Response(file.content, headers=_STATIC_HEADERS, media_type=file.media_type)
    raise NotFoundError("the dashboard has no such file")


@router.get("/openapi.json")
async def get_openapi_document(request: Request) -> Response:
    return create_json_response(build_openapi_document(request.app))
