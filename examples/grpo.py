"""python examples/grpo.py MODEL DATA OUTPUT_DIR

DATA is a JSONL or Parquet file with `prompt`, `answer` and any `images`, as TRL names them.
"""

import sys

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOConfig, GRPOTrainer

import kimi_hf


class Tuner(kimi_hf.TrainerMixin, GRPOTrainer):
    pass


def has_the_answer(completions: list[list[dict]], answer: list[str], **_: object) -> list[float]:
    """`content` is the answer alone. The reasoning is in `reasoning_content`."""
    return [float(right in turns[-1]["content"]) for turns, right in zip(completions, answer, strict=True)]


def main(path: str, file: str, output_dir: str, **settings: object) -> Tuner:
    data = load_dataset("parquet" if file.endswith(".parquet") else "json", data_files=file, split="train")
    arguments = GRPOConfig(output_dir, **{"max_completion_length": 4096, "learning_rate": 1e-5} | settings)
    model = AutoModelForImageTextToText.from_pretrained(path, device_map="auto")
    parts = {"train_dataset": data, "processing_class": AutoProcessor.from_pretrained(path)}
    trainer = Tuner(model, reward_funcs=has_the_answer, args=arguments, peft_config=LoraConfig(), **parts)
    trainer.train(trainer.last_checkpoint())
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
