"""Plain tables, and their rendering as text, HTML, LaTeX and Markdown."""
