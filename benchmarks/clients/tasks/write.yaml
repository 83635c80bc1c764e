include: _facts
task: facts_write
output_type: generate_until
doc_to_target: ending
generation_kwargs: {until: [".", ",", "\n", ";", "!"], max_gen_toks: 8, do_sample: false}
filter_list: [{name: trimmed, filter: [{function: remove_whitespace}, {function: take_first}]}]
metric_list: [{metric: exact_match}]
