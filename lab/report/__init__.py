"""Reports read results and nothing else. One document is rendered as Markdown, as HTML and for a terminal."""
