"""The built wheel, installed and run far from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.servers import make_home

CHECKOUT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy and by way of the sdist, so that nothing stale can slip into it."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(CHECKOUT / "xinf", source / "xinf")
    for name in ("pyproject.toml", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    (built,) = source.glob("dist/*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (path for path in CHECKOUT.glob("xinf/**/*") if path.is_file())
    expected = {
        path.relative_to(CHECKOUT).as_posix()
        for path in files
        if "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("xinf/")} == expected


@pytest.mark.slow
def test_the_installed_wheel_launches_a_catalog_model_and_answers(wheel, tmp_path):
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", wheel], check=True)
    # Borrow the dependencies. A folder added this way does not bring its editable installs along.
    (site_packages,) = prefix.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def output(*command):
        env = os.environ | {"XINF_HOME": str(make_home(tmp_path / "home")), "PYTHONPATH": ""}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    assert output(python, "-c", "import xinf; print(xinf.__file__)").startswith(str(prefix))
    question = "What is the capital of France?"
    flags = ["--size-in-billions", "0_135", "--temperature", "0", "--max-tokens", "16"]
    assert "Paris" in output(prefix / "bin/xinf", "run", "smollm2-instruct", question, *flags)
