# Fine-tune a model to tag each word, as in named-entity recognition.
#   splat-hf train examples/recipes/token_classification.yaml --model MODEL --data train.conll --eval_data dev.conll --output_dir OUT
task: token_classification
max_length: 256
per_device_train_batch_size: 16
per_device_eval_batch_size: 32
train_sampling_strategy: group_by_length
num_train_epochs: 3
learning_rate: 5e-5
weight_decay: 0.01
warmup_steps: 0.1
save_total_limit: 2
