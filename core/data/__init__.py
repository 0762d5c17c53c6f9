"""Text, tokenizers, languages, the cache and downloads."""
