"""Sends copy prompts to a deployment's frontend."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.plan import ServingPlan
from orchestrator.supervisor.attempt.output_check.prompts import CopyPrompt
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool

_COMPLETION_TOKEN_COUNT = 10
# A reasoning model restates the request before it answers.
_CHAT_TOKEN_COUNT = 64
_RETRY_INTERVAL_S = 0.5


class _CopyChoice(msgspec.Struct):
    text: str | None = None
    message: dict[str, Any] = {}


class _CopyReply(msgspec.Struct):
    choices: tuple[_CopyChoice]


@dataclass(frozen=True, kw_only=True)
class CopyClient:
    clients: HttpClientPool
    serving: ServingPlan
    headers: dict[str, str] | None
    timeout_s: float
    get_last_compile_time: Callable[[], float]
    """Returns a loop time. A request may wait for a kernel to compile for longer than `timeout_s`."""

    async def request_completion(self, prompt: CopyPrompt) -> str:
        """Return the continuation. Errors are retried, since a frontend sheds load while a point drains.

        Raises AttemptError when no reply has come for `timeout_s`.
        """
        body = {"prompt": prompt.completion_text, "max_tokens": _COMPLETION_TOKEN_COUNT}
        errors: list[str] = []

        async def request_with_retries() -> str:
            while (choice := await self._post_request("completions", body, self.serving.deadline_s, errors)) is None:
                await asyncio.sleep(_RETRY_INTERVAL_S)
            return choice.text or ""

        task, started_at = asyncio.create_task(request_with_retries()), get_loop_time()
        try:
            while not task.done():
                remaining_s = max(started_at, self.get_last_compile_time()) + self.timeout_s - get_loop_time()
                if remaining_s <= 0:
                    detail = f" The last error was {errors[-1]}." if errors else ""
                    message = f"The output check got no completion within {self.timeout_s:g} s.{detail}"
                    advice = "Read the frontend's and the workers' logs. policy.stall_s sets the timeout."
                    raise AttemptError(Cause(code=CauseCode.STALLED, cause=message, advice=advice))
                await asyncio.wait([task], timeout=remaining_s)
            return task.result()
        finally:
            task.cancel()

    async def request_chat(self, prompt: CopyPrompt) -> str | None:
        """Return the reply with its reasoning, or None if it fails, as it does without a chat template."""
        body = {"messages": [{"role": "user", "content": prompt.chat_text}], "max_tokens": _CHAT_TOKEN_COUNT}
        choice = await self._post_request("chat/completions", body, self.timeout_s, [])
        if choice is None:
            return None
        return " ".join(value for value in choice.message.values() if isinstance(value, str))

    async def _post_request(
        self, route: str, body: Mapping[str, Any], timeout_s: float, errors: list[str]
    ) -> _CopyChoice | None:
        response = await self.clients.request(
            f"{self.serving.frontend_urls[0]}/v1/{route}",
            body={"model": self.serving.model_name, "temperature": 0, **body},
            timeout_s=timeout_s,
            headers=self.headers,
        )
        if response is None:
            return None
        try:
            return msgspec.json.decode(response.content, type=_CopyReply).choices[0]
        except msgspec.DecodeError:
            errors.append(f"HTTP {response.status_code}: {response.text[:200].strip()}")
            return None
