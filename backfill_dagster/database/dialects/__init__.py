"""All that differs between servers."""
