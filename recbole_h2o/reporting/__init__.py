"""The HTML page, tables, charts and escaping that all reports share."""
