"""Where the profile lives, and reading and updating it."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from codegen.plan.convert import structure
from codegen.plan.errors import PlanError
from codegen.plan.files import check_version, dumps, read_json
from codegen.runtime.transport.profile.records import FORMAT_VERSION, Profile

VARIABLE = "CODEGEN_PROFILE"


def default_path() -> Path:
    """The file that install reads."""
    named = os.path.expanduser(os.environ.get(VARIABLE, ""))
    return Path(named) if named else platformdirs.user_cache_path("parallel-codegen") / "profile.json"


def read(path: Path) -> Profile:
    """A missing or empty file holds no runs. Anything else that is no profile raises `PlanError`."""
    if path.exists() and not path.is_file():
        raise PlanError(f"{path} is not a file")
    if not path.exists() or not path.stat().st_size:
        return Profile(FORMAT_VERSION, ())
    data = read_json(path)
    if not isinstance(data, dict) or "runs" not in data:
        raise PlanError(f"{path} is not a profile")
    try:
        check_version(data, FORMAT_VERSION)
        return structure(data, Profile)
    except PlanError as error:
        raise PlanError(f"{path}: {str(error).splitlines()[0]}") from None


def check_updatable(path: Path) -> None:
    """Fails as `update` would, but before the time for measuring is spent."""
    if path.is_dir():
        raise PlanError(f"{path} is a folder; name a file, such as {path / 'profile.json'}")
    try:
        read(path)
    except PlanError as error:
        raise PlanError(f"{error}; it was left as it is: remove it, or name another file with --out") from None
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
        with suppress(FileNotFoundError):
            path.open("r+b").close()
    except OSError as error:
        raise PlanError(f"cannot write {path}: {error.strerror}") from None


def update(path: Path, measured: Profile) -> None:
    """Add to the file. Readers see the old one or the new one, and writers take turns."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    with _locked(target):
        try:
            with draft.open("wb") as file:
                file.write(dumps(read(target).updated(measured)).encode())
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else the last writer replaced it
                yield
                return
