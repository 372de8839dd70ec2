"""HTTP clients for the job's own servers."""

from typing import Any
from urllib.parse import urlsplit

lazy import httpx


class HttpClientPool:
    """Keeps one client for each server, because a request's cost in httpx grows with the size of its pool."""

    def __init__(self) -> None:
        self._clients: dict[str, httpx.AsyncClient] = {}

    def get_client(self, url: str) -> httpx.AsyncClient:
        server = urlsplit(url).netloc
        if server not in self._clients:
            # Loading the trust store costs 20 ms a client, and the job's own servers speak plain HTTP.
            self._clients[server] = httpx.AsyncClient(trust_env=False, verify=url.startswith("https:"))
        return self._clients[server]

    async def request(
        self, url: str, *, body: Any = None, timeout_s: float = 5.0, headers: dict[str, str] | None = None
    ) -> httpx.Response | None:
        """Send a GET, or a POST if there is a JSON `body`. Return None on a timeout or a connection error."""
        method = "GET" if body is None else "POST"
        try:
            return await self.get_client(url).request(method, url, json=body, timeout=timeout_s, headers=headers)
        except httpx.HTTPError:
            return None

    async def request_json(self, url: str, **options: Any) -> dict[str, Any]:
        """Return the JSON object of a 200 response, and an empty dict in any other case."""
        response = await self.request(url, **options)
        try:
            value = response.json() if response is not None and response.status_code == 200 else {}
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()
        self._clients.clear()
