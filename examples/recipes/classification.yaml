# Fine-tune a decoder or an encoder on a table of texts and labels.
#   splat-hf train examples/recipes/classification.yaml --model MODEL --data train.tsv --eval_data dev.tsv --output_dir OUT
task: classification
max_length: 128
per_device_train_batch_size: 32
per_device_eval_batch_size: 32
train_sampling_strategy: group_by_length
num_train_epochs: 1
learning_rate: 5e-5
weight_decay: 0.01
warmup_steps: 0.1
save_total_limit: 2
