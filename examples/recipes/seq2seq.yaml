# Fine-tune an encoder-decoder, such as T5 or BART, to write a target text for a source text.
#   splat-hf train examples/recipes/seq2seq.yaml --model MODEL --data train.jsonl --eval_data dev.jsonl --output_dir OUT
task: seq2seq
max_length: 512
per_device_train_batch_size: 8
per_device_eval_batch_size: 8
train_sampling_strategy: group_by_length
num_train_epochs: 3
learning_rate: 1e-4
warmup_steps: 0.05
save_total_limit: 2
