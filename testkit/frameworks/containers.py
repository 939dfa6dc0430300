"""Harbor tasks in real containers, on an image that is made of this machine's own programs."""

import re
import shutil
import subprocess
from pathlib import Path

IMAGE = "localhost/inflight-test:1"
_PROGRAMS = """bash sh cat chmod chown cp curl cut date dirname env find grep head id ln ls mkdir mktemp mv ps
readlink rm sed setsid sleep stat stty tail tar tee tmux touch tr uname wc which"""
# crun refuses a host that has both versions of cgroups, and the default limits exceed those of many a CI job.
_SETTINGS = """[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
"""


def prepare(folder):
    """Imports `IMAGE`. Returns the variables that Podman needs."""
    (settings := folder / "containers.conf").write_text(_SETTINGS)
    root = folder / "root"
    for name in ("app", "tmp", "root", "etc", "bin"):
        (root / name).mkdir(parents=True)
    (root / "etc" / "passwd").write_text("root:x:0:0::/root:/bin/bash\n")
    shutil.copytree("/lib/terminfo", root / "lib" / "terminfo")
    shutil.copytree("/usr/lib/locale/C.utf8", root / "usr" / "lib" / "locale" / "C.utf8")
    programs = {name: shutil.which(name, path="/usr/bin:/bin") for name in _PROGRAMS.split()}
    assert all(programs.values()), f"Install {[name for name, path in programs.items() if not path]}"
    linked = subprocess.run(["ldd", *programs.values()], capture_output=True, text=True).stdout
    libraries = {Path(path) for path in re.findall(r"(/\S+) \(0x", linked)}
    libc = next(path for path in libraries if path.name.startswith("libc.so"))
    for library in libraries | {libc.with_name(name) for name in ("librt.so.1", "libdl.so.2", "libpthread.so.0")}:
        (copy := root / library.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, copy)
    for name, path in programs.items():
        shutil.copy(path, root / "bin" / name)
    archive = shutil.make_archive(str(folder / "image"), "tar", root)
    subprocess.run(["podman", "import", "--quiet", "--change=WORKDIR=/app", archive, IMAGE], check=True, timeout=120)
    return {"CONTAINERS_CONF": str(settings)}


def write_task(folder, instruction, test):
    (folder / "environment").mkdir(parents=True)
    (folder / "environment" / "Dockerfile").write_text(f"FROM {IMAGE}\n")
    (folder / "instruction.md").write_text(instruction)
    (folder / "task.toml").write_text("[agent]\ntimeout_sec = 300\n[verifier]\ntimeout_sec = 60\n")
    (folder / "tests").mkdir()
    (folder / "tests" / "test.sh").write_text(f"#!/bin/bash\n{test}\n")


def running(worker):
    """The containers and networks of the worker with that pid."""
    listings = ["ps", "--all", "--format={{.Names}}"], ["network", "ls", "--format={{.Name}}"]
    names = (subprocess.check_output(["podman", *listing], text=True).split() for listing in listings)
    return [name for found in names for name in found if re.match(rf"inflight-\w+-{worker}-", name)]
