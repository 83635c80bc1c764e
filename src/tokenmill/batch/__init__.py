"""Answers a file of requests in OpenAI's batch format, through the server's own handlers."""
