"""A result as a document: sections of plain blocks and pictures, and their rendering."""
