import asyncio
import time

from orchestrator.supervisor.common.clock import PausingEventLoop


def test_a_pause_of_the_supervisor_expires_no_timeout():
    async def pause_inside_timeout():
        async with asyncio.timeout(2) as timeout:
            time.sleep(2.1)
            await asyncio.sleep(0.01)
        return timeout.expired()

    assert asyncio.run(pause_inside_timeout(), loop_factory=PausingEventLoop) is False
