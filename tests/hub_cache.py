"""Puts a folder into a Hub cache, as a download would."""

import hashlib
import os
import shutil


def put_in_cache(cache, name, folder):
    """Returns the snapshot's folder, whose files are links."""
    repo, commit = cache / f"models--{name.replace('/', '--')}", hashlib.sha1(name.encode()).hexdigest()
    for part in ("blobs", "refs"):
        (repo / part).mkdir(parents=True)
    (repo / "refs" / "main").write_text(commit)
    for file in (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts):
        blob = shutil.copyfile(file, repo / "blobs" / hashlib.sha1(file.read_bytes()).hexdigest())
        (link := repo / "snapshots" / commit / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return repo / "snapshots" / commit
