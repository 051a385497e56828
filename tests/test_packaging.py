"""The package as users get it: built, installed outside the checkout, and run from another folder."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from folders import ROOT

CONFIG = ROOT / "tests/data/configs/llama"
EXAMPLE = ROOT / "examples/smollm2"
DEPENDENCIES = Path(sysconfig.get_path("purelib"))
# A git hook that runs the tests would point git at the checkout.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}


def run(*command, cwd=None, status=0):
    result = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def build(kind, folder):
    run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "--outdir", folder, ROOT)
    return next(folder.glob("parallel_codegen-*"))


def git_url(folder):
    """A repository of the working tree, so that uncommitted work is tested too."""
    ignored = shutil.ignore_patterns(".git", ".venv", "build", "dist", ".*_cache", ".hypothesis", "__pycache__")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


def install(source, folder, dependencies):
    """Return the Python of a new environment that holds `source` and borrows a folder of dependencies."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source)
    # Python does not read the .pth files of a folder added like this, so the editable checkout stays out.
    (site / "dependencies.pth").write_text(f"{dependencies}\n")
    python = folder / "bin/python"
    assert run(python, "-c", "import codegen; print(codegen.__file__)", cwd=folder).startswith(str(site))
    return python


def required(distribution):
    """What pip would install with it, without extras."""
    for requirement in distribution.requires or ():
        if not re.search(r"\bextra *==", requirement):
            for needed in metadata.distributions(name=re.match(r"[\w.-]+", requirement)[0]):
                yield needed
                yield from required(needed)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build("wheel", tmp_path_factory.mktemp("wheel"))


def test_the_wheel_holds_one_package_with_all_its_files(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    folders = [(Path(folder), files) for folder, _, files in os.walk(ROOT / "codegen", followlinks=True)]
    paths = [folder / file for folder, files in folders if folder.name != "__pycache__" for file in files]
    assert packed == {path.relative_to(ROOT).as_posix() for path in paths}
    assert {"codegen/templates/module.py.jinja", "codegen/runtime/kernels/quantized/matmul.cpp"} <= set(packed)


def test_a_light_install_emits_and_checks(wheel, tmp_path):
    light = tmp_path / "light"
    light.mkdir()
    declared = metadata.PathDistribution(next(p for p in zipfile.Path(wheel).iterdir() if ".dist-info" in p.name))
    for name in {file.parts[0] for needed in required(declared) for file in needed.files} - {"..", "__pycache__"}:
        (light / name).symlink_to(DEPENDENCIES / name)
    python = install(wheel, tmp_path / "environment", light)
    shutil.copy(EXAMPLE / "plan.json", tmp_path)

    run(python, "-m", "codegen", "emit", "plan.json", cwd=tmp_path)
    assert "not checked" in run(python, "-m", "codegen", "check", "plan.json", cwd=tmp_path)
    assert (tmp_path / "generated/parallel.py").read_text() == (EXAMPLE / "generated/parallel.py").read_text()
    assert "install the `torch` extra" in run(python, "-m", "codegen", "freeze", CONFIG, cwd=tmp_path, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_runs_the_job_beside_a_users_own_modules(kind, tmp_path):
    source = git_url(tmp_path / "source") if kind == "git" else build(kind, tmp_path / "source")
    python = install(source, tmp_path / "environment", DEPENDENCIES)
    project = tmp_path / "project"
    for file in ("plan.py", "check.py", "runtime/__init__.py", "templates/module.py.jinja"):
        (project / file).parent.mkdir(parents=True, exist_ok=True)
        (project / file).write_text(f"raise SystemExit('read the {file} of the user')\n")

    run(python, "-m", "codegen", "freeze", CONFIG, "--tp=2", "-o", "plan.json", cwd=project)
    for command in (["emit"], ["check", "--strict"], ["explain", "--html=plan.html"], ["verify"]):
        run(python, "-m", "codegen", *command, "plan.json", cwd=project)
    # The checkout emits the same bytes.
    run(sys.executable, "-m", "codegen", "check", "--strict", project / "plan.json", cwd=ROOT)
