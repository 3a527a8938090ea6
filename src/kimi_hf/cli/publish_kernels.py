"""Upload the built kernels to a kernel repo of yours on the Hub, on the version branch that `kernels` reads.

Your account needs access to create kernel repos: see "Request Kernels Creation" in its settings on the Hub.
"""

import argparse
import json
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import validate_repo_id

from ..ops.kernel_loader import own_kernel_repo

_README = "README.md"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repo", metavar="REPO", help="OWNER/NAME; it is created if it does not exist")
    parser.add_argument("--dry-run", action="store_true", help="list what would be uploaded, without using the network")


def run(arguments: argparse.Namespace) -> None:
    repo, folder = arguments.repo, own_kernel_repo()
    if repo.count("/") != 1:
        raise ValueError(f"Expected a repo as OWNER/NAME, not {repo!r}")
    validate_repo_id(repo)
    branch, files = _contents(folder)
    if arguments.dry_run:
        print(f"Would upload {len(files)} files to the branch {branch} of the kernel repo {repo}:", *files, sep="\n")
        return
    try:
        _upload(repo, branch, folder, files)
    except Exception as error:  # a refused connection is no OSError in the Hub's client
        raise RuntimeError(f"Cannot publish to {repo}: {error}") from error
    print(f"Uploaded {len(files)} files. To use them, set KIMI_HF_KERNELS={repo}@{branch}")


def _contents(folder: Path) -> tuple[str, list[str]]:
    """Gives the version branch, and the files that the builds' metadata lists."""
    builds = {file: json.loads(file.read_text()) for file in folder.glob("build/*/metadata.json")}
    if len(versions := {metadata["version"] for metadata in builds.values()}) != 1:
        raise FileNotFoundError(f"{folder} holds no builds of one version; run `python hub_kernels/build.py`")
    paths = [file.parent / name for file, data in builds.items() for name in (file.name, *data["digest"]["files"])]
    return f"v{versions.pop()}", sorted(path.relative_to(folder).as_posix() for path in paths)


def _upload(repo: str, branch: str, folder: Path, files: list[str]) -> None:
    api = HfApi()
    try:
        api.create_repo(repo, repo_type="kernel", exist_ok=True)
    except HfHubHTTPError as error:
        if error.response.status_code != HTTPStatus.FORBIDDEN:
            raise
        raise PermissionError(
            'your account needs access to create kernel repos. Ask for it under "Request Kernels Creation" in its '
            f"settings on the Hub, and log in with a token that may write ({error})"
        ) from error
    if _README not in api.list_repo_files(repo, repo_type="kernel", revision="main"):
        card = CommitOperationAdd(_README, folder / "build" / "CARD.md")
        api.create_commit(repo, [card], commit_message="Add the card", repo_type="kernel", revision="main")
    api.create_branch(repo, branch=branch, repo_type="kernel", exist_ok=True)
    # A file left from an earlier upload would fail its build's digest.
    builds = tuple({f"build/{name.split('/')[1]}/" for name in files})
    present = api.list_repo_files(repo, repo_type="kernel", revision=branch)
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(name) for name in present if name.startswith(builds) and name not in files),
        *(CommitOperationAdd(name, folder / name) for name in files),
    ]
    api.create_commit(repo, operations, commit_message="Upload the kernels", repo_type="kernel", revision=branch)
