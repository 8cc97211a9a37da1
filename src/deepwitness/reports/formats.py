"""Writing a network's report in the format that its file's name asks for."""

from pathlib import Path

from deepwitness.reports import digest, documents, html, junit, markdown
from deepwitness.suite.reader import Suite


def write_report(suite: Suite, file: Path | None = None) -> Path:
    """Write the report to `file`, or else as HTML beside the suite, and return its path."""
    formats = {".html": html.render, ".xml": junit.render, ".md": markdown.render}
    return documents.write(suite, digest.summarise(suite), formats, file)
