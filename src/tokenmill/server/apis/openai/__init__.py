"""The chat and completions routes of the OpenAI API, with the additions of vLLM."""
