"""python examples/dpo.py MODEL DATA OUTPUT_DIR

DATA is a JSONL or Parquet file with `prompt`, `chosen`, `rejected` and any `images`, as TRL names them.
"""

import sys

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import DPOConfig, DPOTrainer

import kimi_hf

DEFAULTS = {"learning_rate": 1e-5}


class Tuner(kimi_hf.TrainerMixin, DPOTrainer):
    pass


def make_trainer(setup: kimi_hf.FinetuningSetup, arguments: DPOConfig) -> Tuner:
    file = setup.train_file
    data = load_dataset("parquet" if file.endswith(".parquet") else "json", data_files=file, split="train")
    answers = (message for chosen in data["chosen"] for message in chosen if isinstance(message, dict))
    if not any(message.get("reasoning_content") for message in answers):
        setup.mode = "off"  # such records are taught with thinking off, and the run's last lines say so
    model = AutoModelForImageTextToText.from_pretrained(setup.model, device_map="auto")
    processor = AutoProcessor.from_pretrained(setup.model)
    return Tuner(model, args=arguments, train_dataset=data, processing_class=processor, peft_config=LoraConfig())


def main(path: str, file: str, output_dir: str, **settings: object) -> Tuner:
    options = {"model": path, "train_file": file, "output_dir": output_dir} | DEFAULTS | settings
    return kimi_hf.finetune(make_trainer, DPOConfig, [f"--{name}={value}" for name, value in options.items()])


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
