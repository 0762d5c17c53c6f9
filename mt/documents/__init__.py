"""Real text: sentences, protected spans, the glossary and document formats."""
