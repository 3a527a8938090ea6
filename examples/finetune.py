"""python examples/finetune.py --model MODEL --train_file train.jsonl --output_dir tuned"""

from dataclasses import dataclass

from finetuning_setup import Setup, option, run
from transformers import AutoProcessor, Trainer, TrainingArguments

import kimi_hf


class Tuner(kimi_hf.TrainerMixin, Trainer):
    pass


@dataclass
class Arguments(TrainingArguments):
    max_length: int | None = option(None, "in tokens. A longer conversation loses its end")
    padding_free: bool = option(False, "join a batch's conversations into one row")


def make_trainer(setup: Setup, arguments: Arguments) -> Tuner:
    """Fine-tunes with Trainer, by LoRA or in full. The same command resumes a run that was cut short."""
    processor = AutoProcessor.from_pretrained(setup.model)
    collator = kimi_hf.ConversationCollator(
        processor, max_length=arguments.max_length, padding_free=arguments.padding_free, **setup.chat_options
    )
    data = setup.read_data(collator)  # before the model, which is slow to load
    model = setup.load_model(arguments.seed)
    return Tuner(model, arguments, data_collator=collator, processing_class=processor, **data)


if __name__ == "__main__":
    run(make_trainer, Arguments)
