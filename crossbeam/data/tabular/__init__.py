"""Tables in CSV, JSON, Parquet, Arrow and spreadsheet files, and their label columns."""
