"""What produced a stored result."""

import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import flatsharp


@cache
def provenance(device: torch.device) -> dict[str, Any]:
    """Library versions, the device and the commit."""
    cuda = device.type == "cuda"
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    with suppress(OSError):  # Linux names the kind of processor, which decides a run's last digits
        kind = re.findall(
            r"^(vendor_id|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M
        )
        processor = " ".join([processor, *dict(kind).values()])
    return {
        "flatsharp": flatsharp.__version__,
        "commit": _commit(),
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "numpy", "scipy")},
        "device": torch.cuda.get_device_name(device) if cuda else processor,
        "threads": torch.get_num_threads(),
    }


def _commit() -> str | None:
    root = Path(flatsharp.__file__).parents[1]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    except OSError:
        return None
