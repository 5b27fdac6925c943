"""Ray probes external addresses at start-up, so its tests run in a loopback-only namespace."""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.subprocesses import PROJECT_ROOT

# The PID namespace ensures that no process started by Ray outlives the tests.
UNSHARE_FLAGS = ["--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def wrap_in_namespaces(*command):
    user_flags = [] if os.geteuid() == 0 else ["--map-root-user"]
    enable_loopback = ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && "$@"', "sh"]
    return ["unshare", *user_flags, *UNSHARE_FLAGS, *enable_loopback, *command]


# On earlier versions the test group installs Ray, so a missing Ray fails the test.
@pytest.mark.skipif(
    sys.version_info >= (3, 15) and not find_spec("ray"), reason="Ray has no build for Python 3.15"
)
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's network namespaces")
def test_ray_in_a_namespace_with_only_loopback():
    try:
        subprocess.run(wrap_in_namespaces("true"), capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot create a network namespace: {getattr(error, 'stderr', error)}")
    test_file = str(Path(__file__).with_name("inside.py"))
    with tempfile.TemporaryDirectory() as directory:  # tmp_path is too long for Ray's sockets
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": directory}
        flags = [f"--basetemp={directory}/tests", "-v", "--disable-warnings"]
        process = subprocess.run(
            wrap_in_namespaces(sys.executable, "-m", "pytest", test_file, *flags),
            cwd=PROJECT_ROOT,
            env=environment,
            timeout=600,
        )
    assert process.returncode == 0
