"""DeepSeek's chat format: writing prompts, constraining replies and parsing them.

Each chat protocol turns its request into a `Conversation` and a `Turn`. `ChatFormat` makes those a prompt and a
grammar. `ReplyParser` turns the generated tokens into events, which each protocol renders in its own form.
"""
