"""A client for the part of etcd's v3 API that the supervisor needs, through its JSON gateway."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

lazy import httpx

from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool

_RECONNECT_DELAY_S = 0.2


def _encode_base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _decode_key(pair: Mapping[str, Any]) -> str:
    return base64.b64decode(pair["key"]).decode()


class EtcdClient:
    def __init__(self, clients: HttpClientPool, url: str, env: Mapping[str, str]) -> None:
        self._clients = clients
        self._url = url
        self._credentials = {"name": env.get("ETCD_AUTH_USERNAME"), "password": env.get("ETCD_AUTH_PASSWORD")}

    async def enable_authentication(self) -> bool:
        """Create the job's user and enable authentication. Return False while etcd is still starting."""
        calls: tuple[tuple[str, Any], ...] = (
            ("auth/user/add", self._credentials),
            ("auth/role/add", {"name": "root"}),
            ("auth/user/grant", {"user": self._credentials["name"], "role": "root"}),
            ("auth/enable", {}),
        )
        # etcd refuses a call that has already taken effect, so only a login shows that all of them succeeded.
        for path, body in calls:
            if await self._clients.request(f"{self._url}/v3/{path}", body=body) is None:
                return False
        return bool(await self._get_auth_headers())

    async def revoke_lease(self, lease: int) -> None:
        """Delete the keys of a dead process, whose `lease` could otherwise last two more hours."""
        url = f"{self._url}/v3/lease/revoke"
        await self._clients.request(url, body={"ID": str(lease)}, headers=await self._get_auth_headers())

    async def read_value(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it is absent or etcd does not respond."""
        body = {"key": _encode_base64(key)}
        reply = await self._clients.request_json(
            f"{self._url}/v3/kv/range", body=body, headers=await self._get_auth_headers()
        )
        return next((base64.b64decode(pair.get("value", "")) for pair in reply.get("kvs", ())), None)

    async def watch_keys(self, prefix: str) -> AsyncIterator[frozenset[str]]:
        """Yield the keys under `prefix`, now and after each change. A lost connection is re-established."""
        key_range = {"key": _encode_base64(prefix), "range_end": _encode_base64(prefix[:-1] + chr(ord(prefix[-1]) + 1))}
        while True:
            headers = await self._get_auth_headers()
            listing = await self._clients.request_json(
                f"{self._url}/v3/kv/range", body={**key_range, "keys_only": True}, headers=headers
            )
            if listing:
                keys = {_decode_key(pair) for pair in listing.get("kvs", ())}
                yield frozenset(keys)
                request = {"create_request": {**key_range, "start_revision": int(listing["header"]["revision"]) + 1}}
                stream = self._clients.get_client(self._url).stream(
                    "POST", f"{self._url}/v3/watch", json=request, headers=headers, timeout=httpx.Timeout(5, read=None)
                )
                try:
                    async with stream as response:
                        async for line in response.aiter_lines():
                            result = json.loads(line or "{}").get("result", {"canceled": bool(line)})
                            if result.get("canceled"):
                                break
                            for event in result.get("events", ()):
                                apply_change = keys.discard if event.get("type") == "DELETE" else keys.add
                                apply_change(_decode_key(event["kv"]))
                            yield frozenset(keys)
                except httpx.HTTPError, ValueError:
                    pass
            await asyncio.sleep(_RECONNECT_DELAY_S)

    async def _get_auth_headers(self) -> dict[str, str]:
        """Return headers with a new token. Logging in for each request means that no token can have expired."""
        if not self._credentials["name"]:
            return {}
        reply = await self._clients.request_json(f"{self._url}/v3/auth/authenticate", body=self._credentials)
        return {"Authorization": reply["token"]} if "token" in reply else {}
