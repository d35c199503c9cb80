"""`xinf engines` with the real uv. Tiny wheels stand in for the engines' gigabytes."""

import json
import os
import signal
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.cli.commands import XINF, complaint, output, xinf
from tests.environments.wheels import write_wheel
from tests.servers import wait_until
from xinf.model.llm.sglang import SGLangBackend
from xinf.model.llm.vllm import VLLMBackend

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the engines are for Linux")

PYPROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
SGLANG, VLLM = (EXTRAS[name][0].partition("==")[2] for name in ("sglang", "vllm"))
INSTALL = ("engines", "install", "sglang", "--device", "cpu")

# The installer's last step imports the engine, which is where a test can hold it.
WAITS_AT_A_GATE = """
import os, pathlib, time
if gate := os.environ.get("GATE"):
    pathlib.Path(gate).touch()
    while os.path.exists(gate):
        time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def wheels(tmp_path, monkeypatch):
    """The only source of packages."""
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_", "XINF_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "uv.toml").write_text("no-index = true\nno-cache = true")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    monkeypatch.setenv("XINF_HOME", str(tmp_path / "a home"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_wheel(tmp_path / "wheels", "sglang", SGLANG, WAITS_AT_A_GATE, ["sglang-kernel"])
    return tmp_path / "wheels"


def folder():
    return Path(os.environ["XINF_HOME"], "engines", "sglang")


def builds():
    return sorted(folder().glob("build-*"))


def listed(name):
    return next(each for each in json.loads(output("engines", "--json")) if each["name"] == name)


@contextmanager
def installing(gate, *flags):
    """An install that has all but finished, and waits for `gate` to be removed."""
    env = os.environ | {"GATE": str(gate)}
    command = [*XINF, *INSTALL, *flags]
    # A test run in the background ignores SIGINT, and its children would too.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=env, start_new_session=True, preexec_fn=heed) as process:
        try:
            wait_until(gate.exists, "the install reaches its last step")
            yield process
        finally:
            gate.unlink(missing_ok=True)


def test_an_install_takes_the_version_of_the_extra_and_no_gpu_packages_for_a_cpu(wheels):
    write_wheel(wheels, "sglang", "999", "")
    assert "xinf engines install sglang" in listed("SGLang")["problem"]

    said = xinf("engines", "install", "SGLang").stderr
    assert said.index("plain PyTorch") < said.index("Resolved") < said.index("now installed")
    row = next(line for line in output("engines").splitlines() if line.startswith("SGLang"))
    assert row.split() == ["SGLang", SGLANG, "cpu", "pytorch", "usable"]

    before = builds()
    assert "already installed" in xinf(*INSTALL).stderr
    assert builds() == before


def test_a_gpu_build_replaces_a_cpu_build_and_is_unusable_without_a_gpu(wheels):
    write_wheel(wheels, "sglang-kernel", "1")
    output(*INSTALL)
    assert SGLangBackend.installation().device_kinds == ("cpu",)
    output("engines", "install", "sglang", "--device", "cuda")
    assert SGLangBackend.installation().device_kinds == ("cuda",)
    assert len(builds()) == 1
    assert "built for cuda, which this machine does not have" in listed("SGLang")["problem"]


def test_vllm_is_not_downloaded_for_a_machine_that_cannot_run_it():
    message = complaint("engines", "install", "vllm")
    assert all(part in message for part in ("no CPU kernels", "--device cuda", "XINF_VLLM_PYTHON"))
    assert not Path(os.environ["XINF_HOME"]).exists()


@pytest.mark.parametrize(
    ("module", "requires", "shown"),
    [("", ["absent-package"], "absent-package"), ("raise OSError('no libcuda')", [], "no libcuda")],
    ids=["unresolvable", "does not import"],
)
def test_a_failed_install_shows_why_and_keeps_the_earlier_one(wheels, module, requires, shown):
    output(*INSTALL)
    before = builds()
    write_wheel(wheels, "sglang", SGLANG, module, requires)
    result = xinf(*INSTALL, "--force")
    assert result.returncode == 1
    assert shown in result.stderr
    assert result.stderr.endswith("The earlier environment is still in use.\n")
    assert builds() == before
    assert SGLangBackend.installation().version == SGLANG


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_install_keeps_the_earlier_one_and_is_cleared_away(tmp_path, how):
    output(*INSTALL)
    before = builds()
    with installing(tmp_path / "gate", "--force") as process:
        os.killpg(process.pid, how)
        assert process.wait(60) != 0
    assert [(folder() / "current").resolve()] == before
    assert SGLangBackend.installation().version == SGLANG
    if how == signal.SIGKILL:
        output(*INSTALL)
    assert builds() == before


def test_a_second_install_waits_for_the_first_and_builds_nothing(tmp_path):
    gate = tmp_path / "gate"
    with (
        installing(gate) as first,
        subprocess.Popen([*XINF, *INSTALL], stderr=subprocess.PIPE, text=True) as second,
    ):
        assert any("Waiting for another install" in line for line in second.stderr)
        gate.unlink()
        assert "already installed" in second.stderr.read()
    assert (first.returncode, second.returncode, len(builds())) == (0, 0, 1)


def test_a_build_outlives_its_replacement_while_a_model_runs_from_it():
    output(*INSTALL)
    [old] = builds()
    script = (
        "from xinf.model.environments import find_environment\n"
        "find_environment('sglang').hold(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as model:
        model.stdout.readline()
        output(*INSTALL, "--force")
        assert old in builds()
        assert (folder() / "current").resolve() != old
        model.communicate(b"\n")
    output(*INSTALL)
    assert builds() == [(folder() / "current").resolve()]


def test_a_damaged_environment_is_named_and_built_again():
    output(*INSTALL)
    record = folder() / "current" / "xinf.json"
    intact = record.read_text()
    record.write_text('{"format": 99}')
    assert "a newer xinf" in SGLangBackend.installation().problem
    record.write_text(intact)
    (folder() / "current" / "bin" / "python").unlink()  # as when the system's Python is upgraded
    assert "is damaged: run `xinf engines install sglang`" in SGLangBackend.installation().problem
    output(*INSTALL)
    assert SGLangBackend.installation().problem is None


def test_a_setting_names_an_existing_interpreter(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "own"], check=True)
    monkeypatch.setenv("XINF_VLLM_PYTHON", str(tmp_path / "own" / "bin" / "python"))
    assert VLLMBackend.installation().problem.endswith("which has no package vllm")

    wheel = write_wheel(tmp_path, "vllm", "0.1.0+cpu", "raise SystemExit('it was imported')")
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", tmp_path / "own", wheel]
    subprocess.run(uv, check=True)
    assert VLLMBackend.installation().version == "0.1.0+cpu"
    assert f"usable, but xinf is written for vllm=={VLLM}" in output("engines")


@pytest.mark.parametrize(
    ("python", "problem"),
    [("/absent/python", "is not a program"), ("true", "does not run as Python 3.11 or newer")],
)
def test_a_setting_that_names_no_python_says_so(monkeypatch, python, problem):
    monkeypatch.setenv("XINF_VLLM_PYTHON", python)
    assert VLLMBackend.installation().problem == f"XINF_VLLM_PYTHON names {python}, which {problem}"


def test_only_an_engine_with_its_own_environment_can_be_installed():
    assert "Choose vllm or sglang" in complaint("engines", "install", "../tgi")
    assert "xinf's own environment" in complaint("engines", "install", "llama.cpp")


def test_a_home_that_cannot_be_written_is_named():
    Path(os.environ["XINF_HOME"]).write_text("a file")
    result = xinf(*INSTALL)
    assert result.stderr.endswith(f"Error: Cannot install into {folder()}: Not a directory.\n")
