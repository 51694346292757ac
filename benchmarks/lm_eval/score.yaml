include: _questions_yaml
task: stagecoach_score
output_type: loglikelihood
doc_to_target: " {{answer}}"
metric_list: [{metric: perplexity}, {metric: acc}]
