# Adapt the splat layers of a converted decoder to your text, and leave the host's weights as they are.
#   splat-hf train examples/recipes/splat_only.yaml --model MODEL --data train.txt --output_dir OUT
task: causal_lm
tune: splat
max_length: 1024
per_device_train_batch_size: 2
num_train_epochs: 1
learning_rate: 1e-3
warmup_steps: 0.05
lr_scheduler_type: cosine
save_steps: 200
save_total_limit: 2
