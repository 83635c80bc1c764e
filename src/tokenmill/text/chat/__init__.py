"""Messages to the text of a prompt."""
