include: _questions_yaml
task: stagecoach_choose
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: "{{choices.index(answer)}}"
metric_list: [{metric: acc}, {metric: acc_norm}]
