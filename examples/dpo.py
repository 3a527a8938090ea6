"""python examples/dpo.py MODEL DATA OUTPUT_DIR

DATA is a JSONL or Parquet file with `prompt`, `chosen`, `rejected` and any `images`, as TRL names them.
"""

import sys

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import DPOConfig, DPOTrainer

import kimi_hf


class Tuner(kimi_hf.TrainerMixin, DPOTrainer):
    pass


def main(path: str, file: str, output_dir: str, **settings: object) -> Tuner:
    data = load_dataset("parquet" if file.endswith(".parquet") else "json", data_files=file, split="train")
    arguments = DPOConfig(output_dir, **{"per_device_train_batch_size": 1, "learning_rate": 1e-5} | settings)
    model = AutoModelForImageTextToText.from_pretrained(path, device_map="auto")
    processor = AutoProcessor.from_pretrained(path)
    trainer = Tuner(model, args=arguments, train_dataset=data, processing_class=processor, peft_config=LoraConfig())
    trainer.train(trainer.last_checkpoint())
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
