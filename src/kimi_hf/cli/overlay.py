"""Make a folder that loads without kimi_hf, by linking a downloaded checkpoint's weights."""

import argparse
import shutil
from functools import partial
from pathlib import Path

from ..checkpoint.files import check_copyable
from ..checkpoint.pretrained import outline
from ..checkpoint.save import check_no_adapter, has_vocabulary, is_overwritten, write_companions
from ..checkpoint.staged_folder import READY, check_destination, finish, staged_folder
from ..formats.modelslim import DESCRIPTION_NAME


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SRC", help="the checkpoint's folder, which is only read")
    parser.add_argument("destination", type=Path, metavar="DST", help="a new or empty folder")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that DST already holds")


def run(arguments: argparse.Namespace) -> None:
    if (arguments.destination / READY).is_dir() and not arguments.overwrite:
        finish(arguments.destination)
        return print(f"Finished {arguments.destination}, whose writing had been cut short.")
    check_destination(arguments.source, arguments.destination, arguments.overwrite)
    check_no_adapter(arguments.destination)
    source = arguments.source.resolve()
    model, checkpoint = outline(source)
    for name in ("LICENSE", "chat_template.jinja"):  # whose text is copied as it is
        check_copyable(source, source / name)
    linked, copied = list(checkpoint.shards), [checkpoint.index] if checkpoint.index else []
    if checkpoint.description is not None:
        copied.append(DESCRIPTION_NAME)
        linked += [checkpoint.description.rotation_file] if checkpoint.rotation else []

    stale = partial(is_overwritten, arguments.destination, has_vocabulary(source))
    with staged_folder(arguments.destination, stale) as folder:
        for name in linked:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(source / name)
        for name in copied:
            shutil.copyfile(source / name, folder / name)
        write_companions(type(model), model.config, source, folder)
    print(f"Wrote {arguments.destination}. Its weights are links into {source}.")
