"""What `import trtfuse` does to its process."""

import os
import subprocess
import sys

import pytest

TELEMETRY = "ORT_DISABLE_TELEMETRY"


@pytest.mark.parametrize(("own", "value"), [({}, "1"), ({TELEMETRY: "0"}, "0")])
def test_telemetry_is_off_before_onnx_runtime_loads_unless_the_user_chose(own, value):
    environment = {name: given for name, given in os.environ.items() if name != TELEMETRY} | own
    code = f"import os, sys, trtfuse; print(os.environ.get({TELEMETRY!r}), 'onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == [value, "False"]
