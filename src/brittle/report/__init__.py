"""Statistics, tables, figures and the page, from the records alone. Nothing here imports torch."""
