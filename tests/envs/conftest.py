import os
import shutil
import subprocess

import pytest

from tests.envs.support import provide_reasoning_gym


@pytest.fixture(scope="session")
def reasoning_gym():
    provide_reasoning_gym()


@pytest.fixture(scope="session")
def bubblewrap(tmp_path_factory):
    """Puts bwrap on the PATH. Where it is not installed, the system's package is unpacked, which needs no root."""
    with pytest.MonkeyPatch.context() as patch:
        if not shutil.which("bwrap"):
            if not shutil.which("apt-get"):
                pytest.fail("The sandbox's tests need bubblewrap. Install it with your system's package manager.")
            folder = tmp_path_factory.mktemp("bubblewrap")
            (folder / "partial").mkdir()
            apt = ["apt-get", "-qq", "-o", f"Dir::State::lists={folder}", "-o", f"Dir::Cache={folder}"]
            for step in (["update"], ["download", "bubblewrap"]):
                subprocess.run([*apt, *step], cwd=folder, check=step != ["update"], timeout=120)
            subprocess.run(["dpkg-deb", "-x", *folder.glob("bubblewrap*.deb"), folder], check=True)
            patch.setenv("PATH", str(folder / "usr" / "bin"), prepend=os.pathsep)
        yield
