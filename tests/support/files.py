"""Looking at and tampering with files, and running other processes."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import xxhash

ROOT = Path(__file__).parents[2]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def split(content):
    """A safetensors file's header, and its data."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def joined(header, data=b""):
    raw = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(raw).to_bytes(8, "little") + raw + data


def is_compressed(path):
    return "ptwm_hf_format" in (split(Path(path).read_bytes())[0].get("__metadata__") or {})


def forged(content, **manifest):
    """A compressed file with other manifest fields, and a header checksum that holds."""
    header, data = split(content)
    metadata = header["__metadata__"]
    metadata["ptwm_hf_manifest"] = json.dumps(json.loads(metadata["ptwm_hf_manifest"]) | manifest)
    return sealed(header, data)


def sealed(header, data):
    header["__metadata__"]["ptwm_hf_checksum"] = "0" * 32
    header["__metadata__"]["ptwm_hf_checksum"] = xxhash.xxh3_128_hexdigest(json.dumps(header).encode())
    return joined(header, data)


def damage(path, name, at=0.5):
    """Flip one bit inside a tensor's stored bytes."""
    content = bytearray(Path(path).read_bytes())
    header, data = split(content)
    start, stop = header[name]["data_offsets"]
    content[len(content) - len(data) + start + int((stop - start) * at)] ^= 4
    Path(path).write_bytes(content)


def run_python(*arguments, env=None, check=True, cwd=None, timeout=600):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=timeout)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done


def run_code(code, *arguments, **options):
    return run_python("-c", textwrap.dedent(code), *arguments, **options)


def run_ranks(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return run_python(*launcher, *arguments, env={"GLOO_SOCKET_IFNAME": loopback})
