"""Results formatted for the console, Markdown and HTML."""
