"""From files to batches: conversations, tables, media and sampling."""
