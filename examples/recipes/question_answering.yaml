# Fine-tune a model to mark the answer to a question in a context.
#   splat-hf train examples/recipes/question_answering.yaml --model MODEL --data train.json --eval_data dev.json --output_dir OUT
task: question_answering
max_length: 384
per_device_train_batch_size: 16
per_device_eval_batch_size: 32
train_sampling_strategy: group_by_length
num_train_epochs: 2
learning_rate: 3e-5
weight_decay: 0.01
warmup_steps: 0.1
save_total_limit: 2
