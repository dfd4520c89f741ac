"""Train a Splat decoder on packed text with the stock Trainer: every weight, the splat layers alone, or LoRA.

accelerate launch examples/train_causal_lm.py MODEL train.txt --tune lora --output_dir OUT --learning_rate 2e-4
"""

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments, set_seed

from splat_hf.evaluation.health import splat_modules
from splat_hf.evaluation.loading import load_tokenizer
from splat_hf.training.callbacks import HealthCallback
from splat_hf.training.data import Rows
from splat_hf.training.examples import build_collator, build_dataset, packed_examples
from splat_hf.training.optimizers import splat_optimizer

parser = HfArgumentParser(TrainingArguments, description=__doc__)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--max_length", type=int, default=512)
parser.add_argument("--tune", choices=("full", "splat", "lora"), default="full")
args, options = parser.parse_args_into_dataclasses()

set_seed(args.seed)  # a LoRA starts from random numbers
tokenizer = load_tokenizer(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
if options.tune == "splat":
    model.requires_grad_(False)
    for _, layer in splat_modules(model):
        layer.requires_grad_(True)
if options.tune == "lora":
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["splat"])
    model = get_peft_model(model, lora)

args.remove_unused_columns = False  # keep position_ids, which mark where each document starts
trainer = Trainer(
    model,
    args,
    train_dataset=build_dataset(packed_examples, Rows(options.data), tokenizer, options.max_length),
    data_collator=build_collator("causal_lm", tokenizer),
    processing_class=tokenizer,
    optimizer_cls_and_kwargs=splat_optimizer(model, args),
)
trainer.add_callback(HealthCallback(trainer))
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
if options.tune == "lora":
    trainer.model = model.merge_and_unload()
trainer.save_model()
