"""Finding, downloading, indexing and converting weights."""
