"""What NVIDIA's assembler makes of a kernel. It needs no GPU."""

import os
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

from trtfuse.plugins.launch.ptx import Kernel


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int


def resources(kernel: Kernel) -> Resources:
    (target,) = re.findall(r"^\.target (sm_\w+)", kernel.ptx, re.MULTILINE)
    tools = triton.knobs.nvidia
    ptxas = getattr(tools, "ptxas_blackwell", tools.ptxas) if int(target[3:].rstrip("af")) >= 100 else tools.ptxas
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(kernel.ptx)
        file.flush()
        command = [ptxas.path, "-v", f"-arch={target}", file.name, "-o", os.devnull]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return Resources(
        *(int(re.findall(pattern, log)[0]) for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores"))
    )
