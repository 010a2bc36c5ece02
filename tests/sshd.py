"""A real sshd on loopback, with keys, settings and a home folder of its own."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from edgessm.targets.remote import Remote


@contextmanager
def serving(folder: Path, home: Path):
    """Yield the `Remote` of a device whose Python is this one, and where pip finds nothing."""
    sshd = shutil.which("sshd", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    if not sshd:
        pytest.skip("sshd is not installed")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # which its service would have made
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "known_hosts").write_text(f"board {(folder / 'host_key.pub').read_text()}")
    (folder / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey "{folder}/host_key"
        AuthorizedKeysFile "{folder}/user_key.pub"
        AuthenticationMethods publickey
        PidFile none
        StrictModes no
        PermitUserRC no
        SetEnv "HOME={home}" PIP_NO_INDEX=1 PIP_CONFIG_FILE={os.devnull} OMP_NUM_THREADS=1
    """)
    (folder / "ssh_config").write_text(f"""
        HostName 127.0.0.1
        Port {port}
        HostKeyAlias board
        UserKnownHostsFile "{folder}/known_hosts"
        IdentityFile "{folder}/user_key"
        IdentitiesOnly yes
        IdentityAgent none
        BatchMode yes
    """)
    log = folder / "log"
    log.touch()
    with subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config", "-E", log]) as server:
        try:
            while "Server listening" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.02)
            ssh = shlex.join(["ssh", "-F", str(folder / "ssh_config")])
            yield Remote(f"{getpass.getuser()}@board", ssh, sys.executable)
        finally:
            server.terminate()
