"""Runs SeaweedFS, a real S3 server, on loopback ports."""

import contextlib
import os
import shutil
import socket
import subprocess

import fsspec
import pytest
from llama_server import wait_until

from support.paths import BUILD

PROGRAM = shutil.which("weed", path=os.pathsep.join([str(BUILD / "tools" / "bin"), os.environ["PATH"]]))

_PORT_FLAGS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


@contextlib.contextmanager
def running(folder, bucket):
    """Yield the process of a server with one empty bucket. Meanwhile the environment leads S3 clients to it alone."""
    ports = dict(zip(_PORT_FLAGS, _free_ports(len(_PORT_FLAGS)), strict=True))
    command = [PROGRAM, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=64", "-master.telemetry=false", "-volume.max=0", "-volume.minFreeSpace=0"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    log_path = folder / "log"

    with (
        _environment_for(ports["s3.port"]),
        log_path.open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):

        def is_listening():
            assert process.poll() is None, log_path.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

        try:
            wait_until(is_listening)
            fsspec.get_filesystem_class("s3").clear_instance_cache()  # they may lead to an earlier server's port
            fsspec.filesystem("s3").mkdir(bucket)
            yield process
        finally:
            process.kill()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def _environment_for(port):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        yield
