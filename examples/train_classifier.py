"""Fine-tune a Splat model for classification or regression with the stock Trainer.

accelerate launch examples/train_classifier.py MODEL train.tsv dev.tsv --output_dir OUT [--regression]
"""

from transformers import AutoModelForSequenceClassification, HfArgumentParser, Trainer, TrainingArguments, set_seed

from splat_hf.evaluation.loading import load_tokenizer
from splat_hf.evaluation.metrics import task_metrics
from splat_hf.training.data import Rows, class_names
from splat_hf.training.examples import build_dataset, labelled_examples

parser = HfArgumentParser(TrainingArguments, description=__doc__)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("eval_data")
parser.add_argument("--max_length", type=int, default=128)
parser.add_argument("--regression", action="store_true")
args, options = parser.parse_args_into_dataclasses()

kind = "number" if options.regression else "class"
train_rows, eval_rows = Rows(options.data, labelled=kind), Rows(options.eval_data, labelled=kind)
names = ["score"] if options.regression else class_names(train_rows)
label2id = {name: index for index, name in enumerate(names)}

set_seed(args.seed)
tokenizer = load_tokenizer(options.model)
model = AutoModelForSequenceClassification.from_pretrained(
    options.model,
    dtype="float32",
    id2label=dict(enumerate(names)),
    label2id=label2id,
    pad_token_id=tokenizer.pad_token_id,
)

settings = (tokenizer, options.max_length, None if options.regression else label2id)
trainer = Trainer(
    model,
    args,
    train_dataset=build_dataset(labelled_examples, train_rows, *settings),
    eval_dataset=build_dataset(labelled_examples, eval_rows, *settings),
    processing_class=tokenizer,
    compute_metrics=lambda result: task_metrics(result.predictions, result.label_ids),
)
trainer.model_accepts_loss_kwargs = False  # the head returns a plain mean, which Trainer must average over batches
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_metrics("eval", trainer.evaluate())
trainer.save_model()
