"""`save_pretrained` for every family."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PROCESSOR_MAPPING, TOKENIZER_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    CHAT_TEMPLATE_DIR,
    GENERATION_CONFIG_NAME,
    IMAGE_PROCESSOR_NAME,
    PROCESSOR_NAME,
)
from transformers.utils.hub import create_and_tag_model_card, hf_api

from ..ops.kernel_loader import KERNEL_FOLDER
from ..parallel.device_maps import parse_size
from ..upstream.methods import Model, Stock
from ..upstream.transformers_internals import has_injected_adapter
from .files import Checkpoint, Source, holds_weights
from .json_files import PROCESSOR_FILES, read_json_object, write_json_object
from .load import outline_of
from .origin import ORIGIN
from .remote_code import is_our_code, save_kernels, upload_kernels, write_model_code
from .staged_folder import staged_folder
from .writing import write_weights


class CheckpointSaving(PreTrainedModel):
    _auto_classes: tuple[str, ...] = ()  # those that a saved checkpoint's `auto_map` points at this class
    _rotation: Tensor | None = None  # a rotated ModelSlim folder's, kept to be saved again
    _text_end: int | None = None  # the tokenizer's `eos_token_id`
    _reply_end: int | list[int] | None = None  # the config's, as it was loaded
    _unread: Mapping[str, str] = {}  # the shards with tensors that this class does not load, and the name of one

    def _restore_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Undoes `_adapt_stored`."""
        return tensors

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = "50GB",
        variant: str | None = None,
        token: str | bool | None = None,
        save_peft_format: bool = True,
        save_original_format: bool = True,
        **kwargs: Any,
    ) -> None:
        """Saves the model with its code and kernels, so that the folder loads without kimi_hf.

        What the folder held stays as it was until everything has been written.
        """
        self._check_saving(kwargs)
        folder, shard_bytes = Path(save_directory), parse_size(max_shard_size, "`max_shard_size`")
        if folder.is_file():
            raise FileExistsError(f"{folder} is a file, and not a folder")
        adapter = has_injected_adapter(self)
        if not adapter and "hf_quantizer" in vars(self):
            raise ValueError("A model loaded with `quantization_config=` cannot be saved: use `kimi-hf convert`")
        self._check_files()
        if not adapter:
            _refuse_adapters(self, folder)
            for file, key in self._unread.items():
                if (own := Path(file).resolve()).parent == folder.resolve() and holds_weights(own.name, variant):
                    raise ValueError(f"Saving over {folder} would lose {key}, which is not loaded. Name another folder")
            state_dict = self._whole_state(dict(self.state_dict() if state_dict is None else state_dict))

        if self.should_save_on_this_rank(is_main_process):
            before = Model.file_times.of(self)(folder) if folder.is_dir() else {}
            stale = (lambda _: False) if adapter else partial(is_replaced, variant=variant)
            with staged_folder(folder, stale) as stage:
                if adapter:
                    options = {"state_dict": state_dict, "save_peft_format": save_peft_format}
                    PreTrainedModel.save_pretrained(self, stage, **options)
                else:
                    state_dict = _without_ties(self, state_dict)
                    write_weights(self, state_dict, stage, shard_bytes, variant, save_original_format)
                    self._save_settings(stage)
                    if any(holds_weights(path.name, variant) for path in folder.iterdir()):
                        self._verify_saved(stage, variant)
            if push_to_hub:
                self._push(folder, before, token, **kwargs)
        self._wait_for_saving()

    def _verify_saved(self, stage: Path, variant: str | None) -> None:
        ours: Any = next(base for base in type(self).__mro__ if not base.__name__.startswith("FSDP"))
        try:
            outline_of(
                ours, self.config_class.from_pretrained(stage), Checkpoint.open(Source(str(stage)), variant, False)
            )
        except (OSError, ValueError) as error:
            raise ValueError(f"{stage.parent} keeps its model, since the new one would not load. {error}") from error

    def _restore_reply_end(self) -> None:
        """Puts the config's end of a reply back.

        Trainer puts the tokenizer's end of text in its place, at which an engine would not stop a reply.
        """
        config = self.config.get_text_config()
        if self._reply_end is not None and config.eos_token_id == self._text_end:
            config.eos_token_id = self._reply_end

    def _save_settings(self, folder: Path) -> None:
        self._restore_reply_end()
        self.config.dtype = self.dtype
        if self.can_generate():
            self.generation_config.save_pretrained(folder)
        self._save_config(self.config, folder)

    @classmethod
    def _save_config(cls, config: PreTrainedConfig, folder: Path) -> None:
        """Saves the config, with the code and the kernels that it points at."""
        config.architectures = [cls.__name__.removeprefix("FSDP")]
        config.auto_map = write_model_code(cls, folder)
        save_kernels(folder)
        config.save_pretrained(folder)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """Does nothing, since `save_pretrained` always writes the code. transformers' copying would follow links."""

    def _push(self, folder: Path, before: dict[str, float], token: Any, **options: Any) -> None:
        commit = {"commit_message": options.pop("commit_message", None), "create_pr": options.pop("create_pr", False)}
        name = options.pop("repo_id", folder.name)
        repo_id = hf_api().create_repo(name, exist_ok=True, token=token, **options).repo_id
        with staged_folder(folder) as stage:
            create_and_tag_model_card(repo_id, self.model_tags, token=token).save(stage / "README.md")
        Model.upload_files.of(self)(folder, repo_id, before, token=token, **commit)

    @Model.upload_files
    def _upload_with_kernels(
        self,
        stock: Stock,
        working_dir: str | os.PathLike[str],
        repo_id: str,
        files_timestamps: dict[str, float],
        **kwargs: Any,
    ) -> Any:
        skipped = files_timestamps | {KERNEL_FOLDER: math.inf}  # transformers cannot upload nested folders
        commit = stock(working_dir, repo_id, skipped, **kwargs)
        upload_kernels(Path(working_dir), repo_id, commit.pr_revision or kwargs.get("revision"), kwargs.get("token"))
        return commit


def _without_ties(model: PreTrainedModel, state: Any) -> dict[str, Tensor]:
    """Leaves tied weights out.

    transformers is shown only aliases. It would copy, on their device, all weights that lie in one buffer.
    """
    starts = Counter((x.device, x.data_ptr()) for x in state.values())
    aliases = {name: x for name, x in state.items() if starts[x.device, x.data_ptr()] > 1}
    kept = remove_tied_weights_from_state_dict(dict(aliases), model)
    return {name: x for name, x in state.items() if name in kept or name not in aliases}


def _refuse_adapters(model: PreTrainedModel, folder: Path) -> None:
    if any(hasattr(module, "base_layer") or hasattr(module, "modules_to_save") for module in model.modules()):
        raise ValueError(
            "This model has PEFT's layers in it, and would not load again. Save the adapter through the model that "
            "`get_peft_model` returned, or save what its `merge_and_unload()` returns"
        )
    check_no_adapter(folder)


def check_no_adapter(folder: Path) -> None:
    if (folder / ADAPTER_CONFIG_NAME).exists():
        raise FileExistsError(f"{folder} holds an adapter, which loading would apply. Choose another folder")


def is_replaced(name: str, variant: str | None = None) -> bool:
    """Says whether saving removes an earlier model's file. A kernel file of another version fails the digest."""
    return name == KERNEL_FOLDER or holds_weights(name, variant)


def is_overwritten(folder: Path, with_processor: bool, name: str) -> bool:
    """Says whether `--overwrite` removes an earlier model's file, which transformers would take for the new one's."""
    of_the_processor = name in (*PROCESSOR_FILES, CHAT_TEMPLATE_DIR) or is_our_code(folder / name)
    return is_replaced(name) or name in (ORIGIN, GENERATION_CONFIG_NAME) or (with_processor and of_the_processor)


def has_vocabulary(source: Path) -> bool:
    return any((source / name).is_file() for name in ("tiktoken.model", "tokenizer.json"))


def write_companions(model_class: Any, config: PreTrainedConfig, source: Path, folder: Path) -> None:
    """Writes the files that go with the weights. None of the source's code is run or copied."""
    if (source / GENERATION_CONFIG_NAME).is_file():
        write_json_object(folder / GENERATION_CONFIG_NAME, read_json_object(source / GENERATION_CONFIG_NAME))
    if (source / "LICENSE").is_file():
        shutil.copyfile(source / "LICENSE", folder / "LICENSE")
    if has_vocabulary(source):
        sees = any((source / name).is_file() for name in (IMAGE_PROCESSOR_NAME, PROCESSOR_NAME))
        encoders = PROCESSOR_MAPPING if sees and type(config) in PROCESSOR_MAPPING else TOKENIZER_MAPPING
        encoders[type(config)].from_pretrained(source).save_pretrained(folder)
    model_class._save_config(config, folder)
