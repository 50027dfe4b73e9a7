"""Finding a data set's files however they were unpacked, and downloading those that can be downloaded."""

import hashlib
import os
import shutil
import tarfile
import urllib.request
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from qmtl import console, files
from qmtl.errors import UserError

MAX_DEPTH = 5


class Tree:
    """The files under some folders, by lower-case name, shallowest first. macOS's stubs are passed over.

    Args:
        advice: Where to get the files, for a user who lacks some.
    """

    def __init__(self, *roots: Path, advice: str = "") -> None:
        self.roots, self.advice = roots, advice
        self._paths: dict[str, list[str]] = {}
        for root in roots:
            if not root.is_dir():
                raise UserError(f"{root} is not a folder. {advice}")
            for folder, name in _walk(str(root.absolute())):
                self._paths.setdefault(name.lower().replace(" .", "."), []).append(f"{folder}/{name}")

    def all(self, name: str) -> list[str]:
        return self._paths.get(name.lower(), [])

    def find(self, *names: str) -> Path | None:
        return next((Path(path) for name in names for path in self.all(name)), None)

    def require(self, name: str) -> Path:
        """The name may begin with the file's folder, as in `irony/mapping.txt`."""
        for path in self.all(name.rpartition("/")[2]):
            if "/" not in name or path.lower().endswith(f"/{name.lower()}"):
                return Path(path)
        raise UserError(f"no {name} under {self.roots[0]}. {self.advice}")

    def names(self) -> Iterator[str]:
        return iter(self._paths)


def gather(name: str, root: str | None, source: str, sha256: Mapping[str, str], clips: tuple[str, str] | None) -> Tree:
    """A data set's files: those under `root`, or its annotations from `source`, and on request an archive of clips."""
    downloads = files.cache_folder() / "data" / name
    folders = [Path(root).expanduser() if root else downloads / "annotations"]
    if not root:
        for file, digest in sha256.items():
            download(f"{source}/{file}", digest, folders[0] / file)
    if clips:
        folders.append(download_archive(*clips, downloads / "clips"))
    return Tree(
        *folders, advice=f"Get {', '.join(sha256)} from {source}, as `--config {name}` does when it has no root."
    )


def fetched_by_hand(root: str | None, title: str, address: str) -> Tree:
    """The files of a data set that is not downloaded for the user."""
    if not root:
        raise UserError(
            f"{title} is not downloaded for you. Get it from {address}, and name its folder with --data.root"
        )
    return Tree(Path(root).expanduser(), advice=f"Get {title} from {address}, and put it there.")


def _walk(root: str) -> Iterator[tuple[str, str]]:
    level = [root]
    for _ in range(MAX_DEPTH):
        below = []
        for folder in level:
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    continue
                if entry.is_dir():
                    below.append(entry.path)
                else:
                    yield folder, entry.name
        level = below


def download(url: str, sha256: str, target: Path) -> None:
    if target.exists():
        return
    console.say(f"Downloading {url}")
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read()
    except OSError as error:
        raise UserError(
            f"cannot download {url}: {error}. "
            "Run `qmtl prepare --download-only` where there is a network, or pass --data.root"
        ) from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{url} does not have the expected SHA-256, so it was not saved")
    files.write(target, content)


def download_archive(repository: str, name: str, target: Path) -> Path:
    """Fetch an archive from a Hugging Face data set and unpack it as `target`, once."""
    from huggingface_hub import hf_hub_download

    target.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(target.with_name(f".{target.name}.lock")):
        if not target.exists():
            try:
                archive = hf_hub_download(repository, name, repo_type="dataset")
            except Exception as error:
                raise UserError(f"cannot download {name} from huggingface.co/datasets/{repository}: {error}") from error
            unpack(Path(archive), target)
    return target


def unpack(archive: Path, target: Path) -> None:
    """Unpack an archive and those directly inside it. No member can land outside `target`."""
    draft = target.with_name(f".{target.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        _extract(archive, draft)
        for inner in sorted(draft.rglob("[!.]*.tar.gz")):
            _extract(inner, inner.parent)
            inner.unlink()
    except (tarfile.TarError, zipfile.BadZipFile, KeyError, OSError, EOFError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(f"cannot unpack {archive}: {error}") from error
    draft.rename(target)


def _extract(archive: Path, folder: Path) -> None:
    shutil.unpack_archive(archive, folder, "zip" if archive.suffix == ".zip" else "gztar")
