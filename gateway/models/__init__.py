"""What is known of a model: template, tokenizer, markers and limits."""
