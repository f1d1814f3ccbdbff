"""What a user reads: fits, tables, plots and distributions."""
