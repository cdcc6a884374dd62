"""Descriptions as JSON, in this format and from earlier ones."""
