"""Text in and out: tokenizer, chat templates, grammars and tool calls."""
