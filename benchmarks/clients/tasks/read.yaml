include: _facts
task: facts_read
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{opening}} {{ending}}."
metric_list: [{metric: word_perplexity}]
