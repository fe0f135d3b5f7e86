include: _facts_yaml
task: facts_perplexity
output_type: loglikelihood_rolling
description: ""
doc_to_text: ""
doc_to_target: "{{question}} The answer is {{choices[label]}}."
metric_list:
  - metric: bits_per_byte
