# Continue training a converted decoder on packed text.
#   splat-hf train examples/recipes/causal_lm.yaml --model MODEL --data train.txt --output_dir OUT
task: causal_lm
max_length: 1024
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
num_train_epochs: 1
learning_rate: 5e-5
weight_decay: 0.01
warmup_steps: 0.05
lr_scheduler_type: cosine
save_steps: 200
save_total_limit: 2
