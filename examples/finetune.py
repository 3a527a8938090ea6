"""python examples/finetune.py --model MODEL --train_file train.jsonl --output_dir tuned

What `kimi-hf finetune` does, as a script to copy.
"""

from dataclasses import dataclass

from transformers import AutoProcessor, Trainer, TrainingArguments

import kimi_hf


class Tuner(kimi_hf.TrainerMixin, Trainer):
    pass


@dataclass
class Arguments(TrainingArguments):
    max_length: int | None = None  # in tokens. If it is given, a longer conversation loses its end
    padding_free: bool = False  # joins a batch's conversations into one row


def make_trainer(setup: kimi_hf.FinetuningSetup, arguments: Arguments) -> Tuner:
    """Fine-tunes with Trainer, by LoRA or in full. The same command resumes a run that was cut short."""
    processor = AutoProcessor.from_pretrained(setup.model)
    options = {"max_length": arguments.max_length, "padding_free": arguments.padding_free, **setup.chat_options}
    collator = kimi_hf.ConversationCollator(processor, skip_logits=not arguments.label_smoothing_factor, **options)
    data = setup.read_data(collator, fill_batches=True)  # before the model, which is slow to load
    model = setup.load_model(arguments.seed)
    return Tuner(model, arguments, data_collator=collator, processing_class=processor, **data)


if __name__ == "__main__":
    kimi_hf.finetune(make_trainer, Arguments)
