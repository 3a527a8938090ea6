"""python examples/grpo.py MODEL DATA OUTPUT_DIR

DATA is a JSONL or Parquet file with `prompt`, `answer` and any `images`, as TRL names them.
"""

import sys

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOConfig, GRPOTrainer

import kimi_hf

DEFAULTS = {"max_completion_length": 4096, "learning_rate": 1e-5, "per_device_train_batch_size": 8}


class Tuner(kimi_hf.TrainerMixin, GRPOTrainer):
    pass


def has_the_answer(completions: list[list[dict] | str], answer: list[object], **_: object) -> list[float]:
    """Rewards the answer in `content`, which has no `reasoning_content`. A prompt that is text gets text."""
    texts = (x if isinstance(x, str) else x[-1]["content"] for x in completions)
    return [float(str(right) in text) for text, right in zip(texts, answer, strict=True)]


def make_trainer(setup: kimi_hf.FinetuningSetup, arguments: GRPOConfig) -> Tuner:
    file = setup.train_file
    data = load_dataset("parquet" if file.endswith(".parquet") else "json", data_files=file, split="train")
    model = AutoModelForImageTextToText.from_pretrained(setup.model, device_map="auto")
    parts = {"train_dataset": data, "processing_class": AutoProcessor.from_pretrained(setup.model)}
    return Tuner(model, reward_funcs=has_the_answer, args=arguments, peft_config=LoraConfig(), **parts)


def main(path: str, file: str, output_dir: str, **settings: object) -> Tuner:
    options = {"model": path, "train_file": file, "output_dir": output_dir} | DEFAULTS | settings
    return kimi_hf.finetune(make_trainer, GRPOConfig, [f"--{name}={value}" for name, value in options.items()])


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
