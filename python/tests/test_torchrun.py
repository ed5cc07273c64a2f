import socket
import subprocess
import sys
from pathlib import Path


def test_four_ranks_agree_with_torch_distributed():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    job = Path(__file__).with_name("torchrun_job.py")
    # On SIGTERM torchrun ends its ranks, which it cannot if it is killed.
    command = [
        "timeout",
        "500",
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=4",
        *address,
        job,
    ]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("passed") == 3
