task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/data/lm-eval/capitals.jsonl
test_split: test
output_type: generate_until
doc_to_text: "Question: What is the capital of {{country}}?\nAnswer:"
doc_to_target: capital
generation_kwargs:
  until: ["\n\n", "Question:", "Q:", "."]
  max_gen_toks: 12
filter_list:
  - name: last_name
    filter:
      - {function: regex, regex_pattern: "[A-Z][a-z]+", group_select: -1}
      - {function: take_first}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
