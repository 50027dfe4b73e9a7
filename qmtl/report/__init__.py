"""What a person reads afterwards: report pages, tables and model cards."""
