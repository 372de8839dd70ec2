"""Gives each data-parallel rank of an SGLang server a port of its own, so that llm-d can choose the rank.

Each argument is `PORT=URL#RANK`. The script needs aiohttp, which SGLang depends on.
"""

from __future__ import annotations

import asyncio
import re
import sys
import time
from collections.abc import Mapping

import aiohttp
from aiohttp import web

# The EPP scrapes every endpoint at this interval, and SGLang renders its metrics on the loop that streams tokens.
METRICS_TTL_S = 0.05
CONNECTION_HEADERS = ("connection", "content-length", "host", "keep-alive", "transfer-encoding")


def copy_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items() if name.lower() not in CONNECTION_HEADERS}


def filter_metrics(text: str, rank: str) -> str:
    """Remove the samples of other ranks, unless `text` has none of `rank`, as for a rank on another node."""
    if f'dp_rank="{rank}"' not in text:
        return text
    return re.sub(rf'(?m)^\w[^\n]*[{{,]dp_rank="(?!{rank}")[^\n]*\n?', "", text)


class UpstreamServer:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self._lock = asyncio.Lock()
        self._metrics_text, self._expires_at = "", 0.0

    async def read_metrics(self) -> str:
        async with self._lock:
            if time.monotonic() >= self._expires_at:
                headers = {"accept-encoding": "identity"}
                async with self._session.get(f"{self._url}/metrics", headers=headers) as response:
                    response.raise_for_status()
                    self._metrics_text = await response.text()
                self._expires_at = time.monotonic() + METRICS_TTL_S
            return self._metrics_text

    async def forward_request(self, request: web.BaseRequest, rank: str) -> web.StreamResponse:
        headers = copy_headers(request.headers) | {"x-data-parallel-rank": rank}
        url, body = self._url + request.raw_path, await request.content.read()
        async with self._session.request(request.method, url, headers=headers, data=body) as upstream:
            response = web.StreamResponse(status=upstream.status, headers=copy_headers(upstream.headers))
            await response.prepare(request)
            async for chunk in upstream.content.iter_any():
                await response.write(chunk)
            return response


async def start_listener(port: int, server: UpstreamServer, rank: str) -> None:
    async def handle_request(request: web.BaseRequest) -> web.StreamResponse:
        try:
            if request.path == "/metrics":
                return web.Response(text=filter_metrics(await server.read_metrics(), rank))
            return await server.forward_request(request, rank)
        except (aiohttp.ClientConnectorError, aiohttp.ClientResponseError) as error:
            return web.Response(status=502, text=str(error))

    # Cancellation closes the upstream connection, which makes SGLang abort the request.
    runner = web.ServerRunner(web.Server(handle_request, access_log=None, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "0.0.0.0", port, backlog=4096).start()


async def main() -> None:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding",),
    )
    servers: dict[str, UpstreamServer] = {}
    for argument in sys.argv[1:]:
        port, url, rank = re.split("[=#]", argument)
        await start_listener(int(port), servers.setdefault(url, UpstreamServer(session, url)), rank)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
