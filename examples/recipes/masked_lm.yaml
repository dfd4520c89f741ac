# Continue training a converted or native encoder by masked language modelling.
#   splat-hf train examples/recipes/masked_lm.yaml --model MODEL --data train.txt --output_dir OUT
task: masked_lm
max_length: 256
mlm_probability: 0.15
per_device_train_batch_size: 16
num_train_epochs: 1
learning_rate: 1e-4
weight_decay: 0.01
warmup_steps: 0.05
save_steps: 200
save_total_limit: 2
