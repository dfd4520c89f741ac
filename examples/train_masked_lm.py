"""Pretrain a native Splat encoder from a config with the stock Trainer.

accelerate launch examples/train_masked_lm.py google-bert/bert-base-uncased train.txt --output_dir OUT
"""

from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

from splat_hf import SplatConfig, SplatForMaskedLM
from splat_hf.evaluation.loading import load_tokenizer
from splat_hf.training.callbacks import HealthCallback
from splat_hf.training.data import Rows
from splat_hf.training.examples import build_collator, build_dataset, masked_examples
from splat_hf.training.optimizers import splat_optimizer

parser = HfArgumentParser(TrainingArguments, description=__doc__)
parser.add_argument("tokenizer")
parser.add_argument("data")
parser.add_argument("--max_length", type=int, default=128)
parser.add_argument("--hidden_size", type=int, default=256)
parser.add_argument("--layers", type=int, default=4)
parser.set_defaults(learning_rate=1e-3)
args, options = parser.parse_args_into_dataclasses()

set_seed(args.seed)
tokenizer = load_tokenizer(options.tokenizer)
config = SplatConfig(
    vocab_size=len(tokenizer),
    pad_token_id=tokenizer.pad_token_id,
    hidden_size=options.hidden_size,
    num_hidden_layers=options.layers,
    is_causal=False,
)
model = SplatForMaskedLM(config)

trainer = Trainer(
    model,
    args,
    train_dataset=build_dataset(masked_examples, Rows(options.data), tokenizer, options.max_length),
    data_collator=build_collator("masked_lm", tokenizer),
    processing_class=tokenizer,
    optimizer_cls_and_kwargs=splat_optimizer(model, args),
)
trainer.model_accepts_loss_kwargs = False  # the head returns a plain mean, which Trainer must average over batches
trainer.add_callback(HealthCallback(trainer))
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
