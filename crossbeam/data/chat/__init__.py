"""Conversations as training examples, in which each assistant turn follows its generation prompt.

A table row passes through these modules:

1. `layout_detection.py` finds its columns. `conversations.py`, `message_parsing.py` and
   `preference_pairs.py` parse them into a `Conversation`.
2. `chat_template.py` selects a template. `template_renderer.py` adapts the messages to it, and
   `template_sandbox.py` runs it in a child process.
3. `turn_rendering.py` and `conversation_rendering.py` locate each turn in the rendered text.
   `field_checks.py` rejects the row if the template omits one of its fields.
4. `conversation_encoding.py` converts the text to tokens and a loss mask.
"""
