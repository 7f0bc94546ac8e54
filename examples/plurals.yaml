# A task of your own for `crossbeam eval --tasks`, in lm-evaluation-harness's format.
task: plurals
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/plurals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: prompt
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
