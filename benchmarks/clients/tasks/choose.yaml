include: _facts
task: facts_choose
output_type: multiple_choice
num_fewshot: 0
doc_to_choice: choices
doc_to_target: label
metric_list: [{metric: acc}, {metric: acc_norm}]
