"""One self-contained HTML page that compares saved results."""
