"""The normative text, one Markdown chapter for each subject."""
