# A small native decoder from scratch, on a stream.
#   splat-hf train examples/recipes/pretrain.yaml --tokenizer openai-community/gpt2 --data corpus/ --output_dir OUT
task: causal_lm
config:
  hidden_size: 256
  layer_types: [linear_attention, linear_attention, linear_attention, full_attention]
streaming: true
max_length: 512
per_device_train_batch_size: 8
max_steps: 2000
learning_rate: 2e-3
muon: true
weight_decay: 0.1
warmup_steps: 0.05
lr_scheduler_type: cosine
save_steps: 200
save_total_limit: 2
