"""python examples/finetune_trl.py --model MODEL --train_file train.jsonl --output_dir tuned --packing"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from transformers import AutoProcessor

import kimi_hf

try:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer
except ModuleNotFoundError as error:
    sys.exit(f"Fine-tuning with TRL needs {error.name}: pip install 'kimi-hf[train]'")


class Tuner(kimi_hf.TrainerMixin, SFTTrainer):
    pass


def make_trainer(setup: kimi_hf.FinetuningSetup, arguments: SFTConfig) -> Tuner:
    """Fine-tunes with TRL's SFTTrainer, by LoRA or in full. The same command resumes a run that was cut short."""
    processor = AutoProcessor.from_pretrained(setup.model)
    collator = kimi_hf.ConversationCollator(
        processor, max_length=arguments.max_length, skip_logits=False, **setup.chat_options
    )
    data = setup.read_data(collator)  # before the model, which is slow to load
    arguments.assistant_only_loss = False  # the collator's labels see to that
    if arguments.packing or arguments.padding_free:
        tables, collate = {key: Dataset.from_list(list(_tokenized(data[key], collator))) for key in data}, None
    else:
        # Our collator reads every layout of record. TRL wants a table, which here only points at the records.
        tables = {key: Dataset.from_dict({key: range(len(data[key]))}) for key in data}
        collate = partial(_collate, collator, data)
        arguments.dataset_kwargs, arguments.remove_unused_columns = {"skip_prepare_dataset": True}, False
    model = setup.load_model(arguments.seed)
    return Tuner(model, arguments, data_collator=collate, processing_class=processor, **tables)


def _tokenized(records: Any, collator: kimi_hf.ConversationCollator) -> Iterator[dict[str, Any]]:
    for record in records:
        if "pixel_values" in (batch := collator([record])):
            raise ValueError(f"{record.source}: TRL packs no images. Use finetune.py with --padding_free.")
        yield {name: batch[name][0].numpy() for name in ("input_ids", "labels")}


def _collate(collator: kimi_hf.ConversationCollator, data: dict[str, Any], rows: list[dict[str, int]]) -> Any:
    return collator([data[key][index] for row in rows for key, index in row.items()])


if __name__ == "__main__":
    kimi_hf.finetune(make_trainer, SFTConfig)
