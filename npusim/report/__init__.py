"""Results as people read them: the summary, pictures and traces."""
