"""DeepSeek's chat format: writing prompts and parsing replies."""
