import asyncio
import gc

import pytest
from nbclient.exceptions import DeadKernelError

from flatsharp.sections.execution import quieten_libraries


@pytest.mark.parametrize(("error", "logged"), [(DeadKernelError, False), (ValueError, True)])
def test_only_a_dead_kernel_goes_unlogged(caplog, error, logged):
    async def fail():
        raise error("abandoned on purpose")

    loop = asyncio.new_event_loop()
    quieten_libraries()
    task = loop.create_task(fail())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    del task
    gc.collect()
    assert ("abandoned on purpose" in caplog.text) == logged
