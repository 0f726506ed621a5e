"""Run a script on a Ray instance that can reach nothing but itself.

    python tests/ray_launcher.py examples/apex_ray.py
    python tests/ray_launcher.py -m pytest tests/ray_cases.py

Left to itself, Ray asks cloud metadata addresses where it is, and listens on the machine's outside address.
So this is the only place where the tests and benchmarks start it, in a network namespace with only loopback.
A process namespace around it ends all of Ray's processes with the script, however that ends.
"""

import os
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

_SELF = Path(__file__).resolve()
_INSIDE = "--inside"
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # also on Linux: take loopback as this node's address
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_worker_niceness": "0",  # by default, actors starve while anything else runs
    "OMP_NUM_THREADS": "1",
}


def _unshare():
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


def obstacle():
    """Return why Ray cannot be run here, or None if it can. This neither imports nor starts Ray."""
    if find_spec("ray") is None:
        return "Ray is not installed"
    if sys.platform != "linux" or not (shutil.which("unshare") and shutil.which("ip")):
        return "Ray is only started in a network namespace, which needs Linux, unshare and ip (iproute2)"
    probe = subprocess.run([*_unshare(), "ip", "link", "set", "lo", "up"], capture_output=True, text=True)
    if probe.returncode:
        return f"Ray is only started in a network namespace, and none can be made: {probe.stderr.strip()}"
    return None


def run(arguments, **options):
    """Run a script, or `-m` and a module, with Ray started. `options` are those of `subprocess.run`."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:  # short, for the paths of sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # turns the metadata look-up off
        # Without settings that could lead Ray to another cluster, or its calls through a proxy.
        kept = {k: v for k, v in os.environ.items() if not k.startswith("RAY_") and "proxy" not in k.lower()}
        if sys.dont_write_bytecode and not Path(find_spec("ray").cached).exists():
            # Every process would compile Ray anew, which on a busy machine outlasts Ray's wait for them.
            kept |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(Path(home, "bytecode"))}
        command = [*_unshare(), sys.executable, str(_SELF), _INSIDE, *map(str, arguments)]
        return subprocess.run(command, env={**kept, **_ENVIRONMENT, "HOME": home}, **options)


def require_isolation():
    """Raise unless loopback is this process's only interface, and Ray's look-ups are turned off."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        raise RuntimeError(f"Ray is not started, because the network has the interfaces {interfaces}")
    configured = Path("~/ray_bootstrap_config.yaml").expanduser().is_file()
    if not configured or any(os.environ.get(name) != value for name, value in _ENVIRONMENT.items()):
        raise RuntimeError("Ray is not started, because its look-ups are on. Use tests/ray_launcher.py.")


def run_inside(arguments):
    require_isolation()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    import ray

    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        num_cpus=4,  # slots for tasks, whatever the machine has
        num_gpus=0,
        resources={"TPU": 0},  # on a machine with one, Ray would ask a metadata address about it
        object_store_memory=1 << 30,
        _temp_dir=os.environ["HOME"],
    )
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == _INSIDE:
        run_inside(sys.argv[2:])
    else:
        sys.exit(obstacle() or run(sys.argv[1:]).returncode)
