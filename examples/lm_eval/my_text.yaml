# An lm-eval task on a local file of {"text": ...} lines. The path is relative to where lm-eval runs.
task: my_text
dataset_path: json
dataset_kwargs:
  data_files:
    test: my_text.jsonl
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list:
  - metric: word_perplexity
  - metric: bits_per_byte
