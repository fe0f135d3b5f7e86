include: _facts_yaml
task: facts_generation
output_type: generate_until
doc_to_target: "{{choices[label]}}"
generation_kwargs:
  until: ["\n", "."]
  max_gen_toks: 12
  do_sample: false
metric_list:
  - metric: exact_match
    ignore_case: true
    regexes_to_ignore: ["^ "]
