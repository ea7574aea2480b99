"""Text tasks: data, metrics, training, prediction, and the comparison of attentions."""
