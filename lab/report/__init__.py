"""Reports. They read results and nothing else, build one document, and render it as Markdown, HTML or for a terminal."""
