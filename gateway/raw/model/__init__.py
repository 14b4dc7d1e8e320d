"""What is known of a model: its files, tokenizer, template and limits."""
