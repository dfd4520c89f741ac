# Fine-tune a decoder or an encoder on a table of texts, or pairs of texts, and scores.
#   splat-hf train examples/recipes/regression.yaml --model MODEL --data train.csv --eval_data dev.csv --output_dir OUT
task: regression
max_length: 128
per_device_train_batch_size: 32
per_device_eval_batch_size: 32
train_sampling_strategy: group_by_length
num_train_epochs: 3
learning_rate: 5e-5
weight_decay: 0.01
warmup_steps: 0.1
save_total_limit: 2
