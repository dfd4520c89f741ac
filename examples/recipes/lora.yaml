# LoRA on every linear layer, with the splat parameters trained in full. OUT gets the merged model.
#   splat-hf train examples/recipes/lora.yaml --model MODEL --data train.jsonl --output_dir OUT
task: causal_lm
tune: lora
lora_rank: 16
lora_alpha: 32
max_length: 1024
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
num_train_epochs: 1
learning_rate: 2e-4
warmup_steps: 0.05
lr_scheduler_type: cosine
save_steps: 200
save_total_limit: 2
