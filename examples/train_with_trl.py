"""Supervised fine-tuning of a converted checkpoint with TRL.

accelerate launch examples/train_with_trl.py MODEL train.jsonl --output_dir OUT

Each line of the file holds "text", "prompt" and "completion", or "messages".
"""

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser
from trl import SFTConfig, SFTTrainer

import splat_hf  # noqa: F401  (registers the Splat classes with Transformers)

parser = HfArgumentParser(SFTConfig, description=__doc__)
parser.add_argument("model")
parser.add_argument("data")
args, options = parser.parse_args_into_dataclasses()

trainer = SFTTrainer(
    model=AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"),
    args=args,
    train_dataset=Dataset.from_json(options.data),
    processing_class=AutoTokenizer.from_pretrained(options.model),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
